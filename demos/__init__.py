"""The Packing Lab app. Installed as `packing_lab`, so every import within it is relative.

The browser owns the state. It sends its settings with each request, and the server answers with a stream of *panels*.
Gradio gives the server, the queue, uploads and the endpoints. The controls are plain HTML inside one `gr.HTML`, because
Gradio's own lose their values with the session. All that the app computes comes from `packing.lab`.

- `page/`: the layout, events, links and endpoints, which all follow from the views.
- `views/`, `figures/` and `lessons/`. `ui/` is what they are made of, and `rules/` is the language of Write it.
- `home/`: the take-home archive. `hardware/`: `packing-lab gpu`.
- `data/`: settings -> tokens -> the chosen row. `state/`: settings, samples and uploads.
- `checkpoints/`: visitors' models, and the worker on which they take turns. `server/`: public mode and its limits.

In `assets/scripts/`:

- `store`, `undo` and `navigation` hold this tab's state, its history and links.
- `storage`, `drafts`, `progress`, `upgrading` and `forgetting` are what the browser keeps.
- `controls`, `uploads`, `panels` and `lessons` each keep a part of the page in step with the store.
- `plots`, `cursors`, `tokens` and `grid` draw. `rows`, `editor`, `head`, `rules` and `measured` serve one view each.
- `gradio` has all knowledge of Gradio, with `styles/0-gradio.css`.
"""

from pathlib import Path

_HERE = Path(__file__).parent
ASSETS = _HERE / "assets" if (_HERE / "assets").is_dir() else _HERE.parent / "assets"  # installed, or a checkout
EXAMPLES = ASSETS.parent / "examples"
