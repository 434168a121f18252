"""The Packing Lab app. Installed as `packing_lab`, so every import within it is relative."""

from pathlib import Path

_HERE = Path(__file__).parent
ASSETS = _HERE / "assets" if (_HERE / "assets").is_dir() else _HERE.parent / "assets"  # installed, or a checkout
EXAMPLES = ASSETS.parent / "examples"
