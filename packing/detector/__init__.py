"""The leakage detector.

`probes` makes `cases`, a `subject` collates and runs them, `locate` finds their examples in the batch, and `observe`
records the call. `experiments` show what is wrong, `causes` say why, and `fixes` tries remedies. `judge` puts one
case through all that, and `verdict` decides which cases run. The result is a `report`.
"""

from .api import check, survey, surveying
from .report import Report
from .trainer import check_trainer

__all__ = ["Report", "check", "check_trainer", "survey", "surveying"]
