"""The formulas beside Pack's figures, with the row's own numbers filled in."""

from markupsafe import Markup

from packing.lab import Packed, Segments

from ..ui.formulas import Terms, formula


def waste(packed: Packed) -> Markup:
    lengths, plan = packed.lengths, packed.plan
    tokens = int(lengths.sum())
    return formula(
        "waste",
        "Lᵢ is the length of example i. Padded, there is a row for each example.",
        r"\text{waste} = 1 - \frac{\sum_i L_i}{\text{rows} \times \text{capacity}}",
        r"\text{padded: } 1 - \frac{$tokens}{$examples \times $capacity} = $padded",
        r"\text{packed: } 1 - \frac{$tokens}{$rows \times $capacity} = $packed",
        tokens=tokens,
        examples=len(lengths),
        rows=len(plan),
        capacity=plan.capacity,
        padded=1 - tokens / (len(lengths) * plan.capacity),
        packed=1 - plan.efficiency,
    )


def mask(segments: Segments) -> Markup:
    return formula(
        "mask",
        "Query q may read key k. e(i) is the example of token i, T the row's length, and Lᵢ that of example i.",
        r"M_{qk} = (k \le q) \text{ and } (e(q) = e(k))",
        r"\text{leaking} = \frac{T(T+1)}{2} - \sum_i \frac{L_i (L_i + 1)}{2} = $causal - ($own) = $leaking",
        causal=segments.allowed_pairs + segments.leaking_pairs,
        own=Terms([Segments([length]).allowed_pairs for length in segments.lengths]),
        leaking=segments.leaking_pairs,
    )


def offsets(segments: Segments) -> Markup:
    return formula(
        "offsets",
        "Example j holds the tokens from cⱼ up to the next offset. Examples and tokens are counted from 0.",
        r"c_0 = 0, \quad c_{j+1} = c_j + L_j",
        r"L = ($lengths) \Rightarrow c = ($offsets)",
        lengths=Terms(segments.lengths.tolist(), ","),
        offsets=Terms(segments.offsets.tolist(), ","),
    )


def positions(segments: Segments) -> Markup:
    own = segments.slices[min(1, len(segments) - 1)]
    token = min(own.start + 3, own.stop - 1)
    return formula(
        "positions",
        "A token's position is its place in the row, less the place where its example starts.",
        r"p_i = i - \text{start of its example}",
        r"p_{$token} = $token - $start = $position",
        token=token,
        start=own.start,
        position=segments.position_ids[token],
    )


def labels(segments: Segments) -> Markup:
    return formula(
        "labels",
        "xᵢ is the id of token i. The model shifts the labels itself: token i − 1 is trained to predict yᵢ.",
        r"y_i = \begin{cases} -100 & \text{if an example starts at } i \\ x_i & \text{otherwise} \end{cases}",
        r"\text{here they start at } $starts",
        starts=Terms(segments.offsets[:-1].tolist(), ","),
    )


def rope(start: int, distance: int) -> Markup:
    """For a key at the start of an example, and a query `distance` after it."""
    return formula(
        "rope",
        "R(α) turns a vector by the angle α. A real head has many such pairs of numbers, each with its own θ.",
        r"R(m\theta)\,q \cdot R(n\theta)\,k = R((m - n)\theta)\,q \cdot k",
        r"m - n = $distance - 0 = $query - $key = $distance",
        distance=distance,
        query=start + distance,
        key=start,
    )


def cost(segments: Segments) -> Markup:
    squares = int((segments.lengths**2).sum())
    return formula(
        "cost",
        "Attention scores pairs of tokens. The rest of the model costs the same for each token, packed or not.",
        r"\text{dense mask: } \Bigl(\sum_i L_i\Bigr)^2 = $total^2 = $dense",
        r"\text{cu\_seqlens: } \sum_i L_i^2 = $terms = $squares",
        total=segments.total,
        dense=segments.total**2,
        terms=Terms(segments.lengths.tolist(), pattern="$x^2"),
        squares=squares,
    )
