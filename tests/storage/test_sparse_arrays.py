import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxsparse as js
from jaxsparse.masks.packing import pack
from tests.storage.helpers import assert_same, random_mask

MASK = random_mask((7, 9), density=0.3)
WEIGHT = np.where(MASK, np.arange(1, 64, dtype=np.float32).reshape(7, 9), 0)


def test_the_buffers_are_those_of_scipy():
    coo, csr = scipy.sparse.coo_array(WEIGHT), scipy.sparse.csr_array(WEIGHT)
    bcoo, bcsr = js.to_bcoo(WEIGHT), js.to_bcsr(jnp.asarray(WEIGHT), pack(MASK))
    assert_same({0: bcoo.data, 1: bcoo.indices}, {0: coo.data, 1: np.stack(coo.coords, 1)})
    found = {0: bcsr.data, 1: bcsr.indices, 2: bcsr.indptr}
    assert_same(found, {0: csr.data, 1: csr.indices, 2: csr.indptr})


@pytest.mark.parametrize("convert", [js.to_bcoo, js.to_bcsr])
class TestBoth:
    def test_products_under_jit(self, convert):
        x = np.arange(9, dtype=np.float32)
        assert np.array_equal(jax.jit(lambda w, x: w @ x)(convert(WEIGHT), x), WEIGHT @ x)

    def test_a_kept_zero_keeps_its_place(self, convert):
        zeros = np.zeros((7, 9), "bfloat16")
        assert (convert(zeros, MASK).nse, convert(zeros).nse) == (MASK.sum(), 0)
        assert convert(zeros, MASK).dtype == jnp.bfloat16

    def test_nothing_is_dropped(self, convert):
        with pytest.raises(ValueError, match="non-zero weight"):
            convert(WEIGHT + 1, MASK)
        with pytest.raises(ValueError, match=r"\(9, 7\).*\(7, 9\)"):
            convert(WEIGHT, MASK.T)
        with pytest.raises(ValueError, match="narrow float64"):
            convert(WEIGHT.astype(np.float64))


def test_only_bcoo_takes_other_ranks():
    weight = WEIGHT.reshape(7, 3, 3)
    assert np.array_equal(js.to_bcoo(weight).todense(), weight)
    with pytest.raises(ValueError, match="to_bcoo"):
        js.to_bcsr(weight)
