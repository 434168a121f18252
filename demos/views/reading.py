"""Beside the examples: how they were read, a picker for each column's role, and a preview of what is trained on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from markupsafe import Markup

from packing.lab import IGNORE, PackingError, Reader

from ..checkpoints.checkpoint import chosen
from ..checkpoints.tokenizing import table_of
from ..data.examples import Data, columns_of, data_of, is_plain_text
from ..server.hosting import Hosting
from ..state.settings import TOKENS, Settings
from ..ui.controls import field, options
from ..ui.markup import join, setter, tag
from ..ui.panels import Panel, Section

# "question" is used for a prompt, because it gets a line break before its answer, and "prompt" gets none.
_ROLES = {
    "question": "Prompt",
    "answer": "Answer",
    "context": "Context",
    "system": "System prompt",
    "text": "Or: whole text",
    "messages": "Or: conversation",
    "chosen": "Or: chosen answer",
    "rejected": "Rejected answer",
}
_PREVIEWED = 2  # examples
_LONGEST_STRETCH = 160  # characters


def show(settings: Settings, hosting: Hosting) -> Iterator[Panel]:
    table_of(checkpoint := chosen(settings, hosting))  # a fault of the model's is none of the examples'
    try:
        data = data_of(settings, checkpoint)
    except PackingError:  # the open view shows the message
        columns = columns_of(settings, hosting)
        if (kept := _still_there(settings, columns, hosting)) != settings.columns:
            yield Panel(Markup(), data={"reset": {"columns": kept}}, failed=True)
            return
        html = [tag("p", "They cannot be read yet."), _pickers(columns, settings)]
        yield Panel(join(html), data={"needsAttention": bool(columns)}, failed=True)
        return
    html = [
        tag("p", data.description),
        _pickers(data.columns, settings),
        trained_text(data, range(len(data.features))[:_PREVIEWED], _LONGEST_STRETCH),
    ]
    yield Panel(join(html), data={"needsAttention": False})


def _still_there(settings: Settings, columns: Sequence[str], hosting: Hosting) -> Mapping[str, str]:
    """The picked columns, without those that were picked for other text, another sheet or another header."""
    if not settings.columns or not (columns or is_plain_text(settings, hosting)):
        return settings.columns
    return Reader.only_among(settings.columns, columns)


def _pickers(columns: Sequence[str], settings: Settings) -> Markup:
    """Also one for any other field that a link has mapped."""
    choices = {"": "automatic"} | {column: column for column in (*columns, *settings.columns.values())}
    roles = _ROLES | {name: name for name in settings.columns if name not in _ROLES}
    pickers = (
        field(
            title, tag("select", *options(choices, settings.columns.get(name)), id=f"column-{name}", data_column=name)
        )
        for name, title in roles.items()
    )
    undo = setter("Recognise them automatically", columns={}) if settings.columns else None
    return tag("div.pickers", *pickers, undo) if len(choices) > 1 else Markup()


def trained_text(data: Data, indices: Iterable[int], longest: int) -> Markup:
    """These examples as the model gets them, with their targets marked. A longer stretch loses its middle."""

    def stretches(index: int) -> Iterator[Markup]:
        pairs = zip(data.features[index]["input_ids"], data.features[index]["labels"], strict=True)
        for is_trained, stretch in groupby(pairs, lambda pair: pair[1] != IGNORE):
            text = data.table.decode(token for token, _ in stretch)
            if len(text) > longest:
                text = f"{text[: longest // 2]} … {text[-longest // 2 :]}"
            yield tag("mark" if is_trained else "span", text)

    examples = (tag("p", tag("b", data.title(index)), " ", *stretches(index)) for index in indices)
    return join(
        [tag("p", "The loss is on ", tag("mark", "marked text"), "."), tag("div.preview", *examples, tabindex=0)]
    )


SECTION = Section("reading", show, TOKENS, at_once=8, is_quiet=True)
