"""The leakage detector.

`probes` makes examples, `subject` runs them through the user's collator and model, and `locate` finds them in
the batch. `experiments` show what is wrong, `causes` say why, and `fixes` tries remedies. `verdict` runs these
in order, and fills a `report`.
"""

from .api import check, survey, surveying
from .report import Report
from .trainer import check_trainer

__all__ = ["Report", "check", "check_trainer", "survey", "surveying"]
