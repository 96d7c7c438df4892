"""Operators that torch's exporter cannot translate by itself."""

import numpy as np
import pytest
import torch

import nbtools as nb


class Ranks(torch.nn.Module):
    """On rounded values, so that there are ties."""

    def forward(self, x):
        x = (x * 2).round()
        boundaries = x[:, :3].sort().values
        return {
            **dict(zip(("along_rows", "rows_at"), x.cummax(0), strict=True)),
            **dict(zip(("along_last", "last_at"), x.long().cummax(-1), strict=True)),
            "left": torch.searchsorted(boundaries, x),
            "right": torch.searchsorted(boundaries.long(), x.long(), right=True, out_int32=True),
            "shared": torch.searchsorted(torch.arange(-1, 3), x + 0.5, side="right"),
        }


@pytest.mark.parametrize("rows", [1, 9])
def test_cummax_and_searchsorted_break_ties_as_pytorch_does(rows):
    x = torch.randn(rows, 6, generator=torch.Generator().manual_seed(0))
    actual = nb.export(Ranks(), sample=torch.randn(4, 6)).run(x=x)
    for name, expected in Ranks()(x).items():
        np.testing.assert_array_equal(actual[name], expected.numpy(), err_msg=name, strict=True)
