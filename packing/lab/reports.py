"""The detector's reports by recipe, as the app shows, stores and opens them."""

from collections.abc import Mapping
from typing import Any

from ..core.errors import PackingError
from ..detector.report import FORMAT, SCOPE, VERSION, Report, as_html, as_json, as_survey


class Reports(dict[str, Report]):
    scope = SCOPE
    to_dict, as_json, as_html = as_survey, as_json, as_html

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Reports":
        """A survey or a single report, of any release."""
        by_name = stored["reports"] if stored["format"] == "packing-lab/survey" else {"": stored}
        if not by_name or any(each["format"] != FORMAT for each in by_name.values()):
            raise ValueError("another format")
        if stored["version"] > VERSION:
            raise PackingError("This report is from a newer version of Packing Lab. Update the app.")
        return cls({name: Report.from_dict(each) for name, each in by_name.items()})
