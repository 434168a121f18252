"""What several views must say about the visitor's examples: what was not used, and what is not in the row on show."""

from itertools import groupby

from markupsafe import Markup

from packing.lab import Packed, count

from ..data.examples import Data
from ..data.rows import Row, capacity_for
from ..server.hosting import CAPACITY, Hosting
from ..state.settings import Settings
from ..ui.markup import code, join, notes, setter, tag
from ..ui.problems import for_the_page


def on_examples(data: Data, packed: Packed, settings: Settings, hosting: Hosting) -> Markup:
    """The reader's warnings, and what became of examples that are too long, with the other choices as buttons."""
    warnings = notes(for_the_page(note, hosting) for note in data.notes)
    if not packed.left_out:
        return warnings
    too_long = [data.numbers[index] for index, length in enumerate(data.lengths) if length > packed.plan.capacity]
    if not too_long:
        return join([warnings, notes([packed.left_out])])
    others = {
        name: title for name, title in Settings.declared()["overflow"].choices.items() if name != settings.overflow
    }
    buttons = [setter(f"{title} instead", overflow=name) for name, title in others.items()]
    if (enough := capacity_for(int(data.lengths.max()))) <= CAPACITY:
        buttons.append(setter(f"Use {enough:,}", capacity=enough))
    said = f"Over the capacity of {packed.plan.capacity:,}: {listed(too_long)}. {packed.left_out}"
    said += " That is only for these rows: your job and its script take whole examples."
    return join([warnings, tag("p.note", said, *buttons)])


def next_step(line: str) -> Markup:
    """Under a result: the command that gives its figures, and the way to a script."""
    where = tag("p.which-row", "Run it in the folder of this archive, which has all it needs.", archive_button("small"))
    same = tag(
        "details", tag("summary", "The same figures on the command line"), code(line, "shell"), where, data_command=""
    )
    return tag("div.next-step", setter("Take it to your training run", "button.primary", view="home"), same)


def archive_button(kind: str) -> Markup:
    return tag(f"button.{kind}", "Download the archive", data_download="archive")


def on_row(row: Row, context: int | None) -> Markup:
    """`context` is the longest row that can be run, if there is a limit."""
    plan = row.packed.plan
    here = row.packed.numbers(plan[row.number - 1])
    said = f"Row {row.number:,} of {len(plan):,}, with {listed(here)}."
    in_order = None
    if here != sorted(here):
        said += " The plan has changed their order, and a token reads only those before it."
        in_order = setter("Keep them in order", strategy="sequential", row=1)
    elsewhere = set(row.packed.records.tolist()) - set(here)
    if not elsewhere:
        return tag("p.which-row", said, in_order)
    said += f" In other rows, out of its reach: {listed(sorted(elsewhere))}."
    tokens, most = int(row.data.lengths.sum()), min(CAPACITY, context or CAPACITY)
    enough = min(capacity_for(tokens), most)
    offer = setter(f"Hold them all: capacity {enough:,}", capacity=enough, row=1) if tokens <= most else None
    return tag("p.which-row", said, in_order, offer)


def on_lone_example(row: Row) -> Markup:
    """A plan starts with the longest examples, which often have a row each. Offers a row that has more to show."""
    sizes = [len(each) for each in row.packed.plan[:10_000]] if len(row.features) == 1 else [1]
    if max(sizes) == 1:
        return Markup()
    number = next(number for number, size in enumerate(sizes, 1) if size >= min(3, max(sizes)))
    offer = setter(f"Open row {number:,}, which holds {sizes[number - 1]:,}", row=number)
    return tag("p.note", "This row holds only one example.", offer)


def listed(numbers: list[int]) -> str:
    """
    >>> listed([2]), listed([9, 1, 2, 3, 5])
    ('example 2', 'examples 1 to 3, 5, 9')
    """
    numbers = sorted(set(numbers))
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    names = [f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:8]]
    more = f" and {count(sum(map(len, runs[8:])), 'other')}" if runs[8:] else ""
    return ("example " if len(numbers) == 1 else "examples ") + ", ".join(names) + more
