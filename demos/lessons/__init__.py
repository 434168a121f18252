"""The lessons are the TOML files in this folder. They and the samples are model-written.

Each `[[step]]` has an `id`, a `title` and a `text` in Markdown, with `$…$` for maths. Links and stored progress hold
the id, so it never changes, and nor does a sample's text. `positions.toml` gives the ids of the steps that older links
count by position. `{name}` in any text is a fact from the live panel, and must be printed in the figure on screen. A
term of `glossary.toml` is bold where the course first uses it. Tests check both.

- `section`, `figure`: the panel, and the one figure of it to show. These, `hide` and `set` carry over to later steps.
- `hide`: parts of the figure that the course has not reached, by their `data-part`. `formulas`: those to show.
- `set`: settings that differ from their defaults. `sample` sets the text and the capacity.
- `quick`: the step is on the ten-minute path. `is_task`: it is done only once its exercise is solved.
- `question`, `choices`, `reveal`: a prediction. Each wrong choice has a `why`. `conceal` hides what gives it away.
- `answer`: the right choice's number, or a fact to match against each choice's `when`.
- `holds`: values or ranges of the facts that the text relies on. Each quoted number but a timing needs one.
- `quote`: functions of `examples/from_scratch.py` to show. `code`, `prints`: a program that the tests run.
"""
