"""One module for each panel: what it computes from the settings, and how it shows that."""

from . import attention, detector, editor, leak, pack, reading, speed, stats, train

_MODULES = (reading, pack, leak, editor, attention, speed, train, stats, detector)
SECTIONS = {section.name: section for section in (*(module.SECTION for module in _MODULES), pack.DOWNLOAD)}
