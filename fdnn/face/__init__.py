"""Face geometry, detection, alignment, masks and compositing.

The web export traces the functions that take only arrays, with `export.array_tracing`. They must not branch on a
value, except through `fields.may_be_true`, nor convert one with `float`, `math` or `np.array`.
"""
