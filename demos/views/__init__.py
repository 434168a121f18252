"""One module for each panel: what it computes from the settings, and how it shows that."""

from . import attention, detector, editor, home, leak, pack, reading, report, speed, stats, timings, train

_MODULES = (reading, pack, leak, editor, attention, speed, timings, train, stats, detector, report, home)
SECTIONS = {section.name: section for section in (*(module.SECTION for module in _MODULES), pack.DOWNLOAD)}
