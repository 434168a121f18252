"""The device on which the app runs its models."""

from ..models import devices


class Device:
    is_out_of_memory = staticmethod(devices.is_out_of_memory)
    release_memory = staticmethod(devices.release_memory)
    hide_accelerators = staticmethod(devices.hide_accelerators)

    def __init__(self, name: str = "auto") -> None:
        self.place = devices.pick_device(name)
        self.is_accelerator = devices.is_accelerator(self.place)
        self.training_dtype = devices.dtype_name(devices.pick_dtype("auto", self.place))

    def bytes_for(self, parameters: int) -> int:
        """Of their weights, as this device would train them."""
        return parameters * devices.DTYPES[self.training_dtype].itemsize

    def free_bytes(self) -> int:
        return devices.free_memory(self.place)
