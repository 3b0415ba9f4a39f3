"""Holds the functions that a written problem may call. It must stand alone, so it gets a copy of each."""

HELPERS = {
    "strided": '''
def strided(values, strides, offset=0):
    """The values, laid out as in the recorded calls."""
    last = offset + sum(max(size - 1, 0) * stride for size, stride in zip(values.shape, strides))
    view = values.new_zeros(last + 1).as_strided(values.shape, strides, offset)
    once = tuple(slice(None if stride else 1) for stride in strides)
    view[once] = values[once]
    return view
''',
    "integers": '''
def integers(shape, low, high, distinct=False, ascending=False, offsets=False, mark=None, in_rows=False):
    """From low to high, both included. Offsets run the whole way. `mark` is a value and its share."""
    count, low = torch.Size(shape).numel(), min(low, high)
    if distinct and in_rows:
        span = high - low + 1
        values = low + torch.rand(*shape[:-1], max(span, shape[-1])).topk(shape[-1]).indices.flatten() % span
    elif distinct:
        values = low + torch.randperm(max(count, high - low + 1))[:count] % (high - low + 1)
    else:
        values = torch.randint(low, high + 1, [count])
    if ascending or offsets:
        values = values.sort().values
    if offsets:
        values[:1], values[1:][-1:] = low, high
    if mark:
        values[1:].masked_fill_(torch.rand(count)[1:] < mark[1], mark[0])
    return values.view(shape)
''',
    "mask": '''
def mask(shape, levels, up_to, in_every_row=None):
    """Each element is one of the levels. `up_to` holds their shares, summed."""
    choices = torch.bucketize(torch.rand(shape), torch.tensor(up_to))
    values = torch.tensor(levels, dtype=torch.float64)[choices]
    if in_every_row is not None and shape and shape[-1]:
        values.scatter_(-1, torch.randint(shape[-1], [*shape[:-1], 1]), in_every_row)
    return values
''',
}
