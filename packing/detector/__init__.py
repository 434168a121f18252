"""The leakage detector. It rests on five rules.

1. The job's own data comes first. Probes are real rows with other tokens, and are made up only where there are none.
2. Logic is judged in fp32. The job's own precision and kernel are a second check.
3. Each check passes, fails or cannot tell, and `results.verdict_of` makes the verdict. Tolerances are measured noise.
4. There is one alone run, and one reader of boundaries. A report is only a result.
5. What is computed is judged, not how.

Imports run one way, down this list:

- `api` and `jobs/`: a user's collator, trainer or loop -> a `Subject` and its `Case`s. `fixes` tries remedies.
- `examination`: which cases run, and the report. `judge` puts one case through the checks.
- `checks/`: one file for each. `causes/` says why one failed.
- `running/`: calling the set-up, and the examples alone.
- `data/`: rows, examples, probes, and finding them in a batch.
- `results`, `catalogue`, `report`, `masks` and `render`: what comes out.
"""

from .api import check, survey, surveying
from .jobs.trainer import check_trainer
from .report import Report

__all__ = ["Report", "check", "check_trainer", "survey", "surveying"]
