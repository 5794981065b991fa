import llvmlite.binding as llvm
import numba
import numpy as np
import pytest

from advsieve.bm3d.cpu import lanes
from advsieve.bm3d.transforms import block_transform, butterflies

MATRIX = np.random.default_rng(1).integers(-3, 4, (8, 8)).astype(float)
mapped = lanes.linear_maps([[np.eye(8)], butterflies(MATRIX)])


# Without reference counting, which Numba lowers to instructions of the host processor.
@numba.njit(_nrt=False, fastmath={"contract"})
def every_operation(values, results, kept):
    first, second = lanes.load(values, 0), lanes.load(values, 17)
    lanes.store(results, 0, lanes.minimum(first, second) / lanes.maximum(lanes.magnitude(second), 2))
    lanes.store(
        results, 16, lanes.shift_down(first, 7) - lanes.exceeds(first, second) * lanes.lane(second, 3)
    )
    lanes.store_rows(results, 32, 8, 0, mapped(1, lanes.load_rows(values, 1, 8, 3)), True)
    return lanes.total(first), lanes.append_below(kept, 2, lanes.to_integers(lanes.load_row(values, 0)), 1)


@pytest.fixture
def arrays():
    values = np.random.default_rng(0).integers(-9, 9, 65).astype(np.float32)
    return values, np.ones(96, np.float32), np.zeros(18, np.int32)


def test_operations_equal_numpy(arrays):
    total, length = every_operation(*arrays)
    values, results, kept = arrays
    first, second = values[:16], values[17:33]
    assert np.array_equal(results[:16], np.minimum(first, second) / np.maximum(abs(second), 2))
    assert np.array_equal(results[16:32], np.append(first[1:], 7) - (first > second) * second[3])
    assert np.array_equal(results[32:].reshape(8, 8), 1 + MATRIX @ np.roll(values[1:].reshape(8, 8), -3, 0))
    assert total == first.sum() and np.array_equal(kept[2:length], first[:8][first[:8] < 1])


@pytest.mark.parametrize("name", ["dct", "bior1.5"])
def test_butterflies_give_the_transform_in_fewer_steps(name):
    factors = butterflies(matrix := block_transform(name)[0])
    assert np.allclose(np.linalg.multi_dot(factors[::-1]), matrix, atol=1e-12)
    assert len(factors) - 1 + np.count_nonzero(factors[-1]) <= 0.8 * np.count_nonzero(matrix)


def test_operations_compile_to_arm_vector_code(arrays):
    every_operation(*arrays)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine()
    except RuntimeError:
        pytest.skip("this llvmlite has no Arm target")
    module = llvm.parse_assembly(every_operation.inspect_llvm(every_operation.signatures[0]))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    assembly = machine.emit_assembly(module)
    assert "fmla" in assembly and ".4s" in assembly
