"""`packing-lab gpu`: its flags, and its checks of the app's views. Those of the library are in `packing.measure`."""
