import llvmlite.binding as llvm
import numba
import numpy as np
import pytest

from advsieve.bm3d.cpu import lanes


# Without reference counting, which Numba lowers to instructions of the host processor.
@numba.njit(_nrt=False)
def every_operation(values, results, kept):
    first, second = lanes.load(values, 0), lanes.load(values, 17)
    lanes.store(results, 0, lanes.minimum(first, second) / lanes.maximum(lanes.magnitude(second), 2))
    lanes.store(
        results, 16, lanes.shift_down(first, 7) - lanes.exceeds(first, second) * lanes.lane(second, 3)
    )
    lanes.store(results, 32, lanes.add_products(first, lanes.load_block(values, 1), lanes.repeated(second)))
    return lanes.total(lanes.load_block(values, 0)), lanes.append_below(kept, 2, lanes.to_integers(first), 1)


@pytest.fixture
def arrays():
    values = np.random.default_rng(0).integers(-9, 9, 65).astype(np.float32)
    return values, np.zeros(48, np.float32), np.zeros(18, np.int32)


def test_operations_equal_numpy(arrays):
    total, length = every_operation(*arrays)
    values, results, kept = arrays
    first, second = values[:16], values[17:33]
    assert np.array_equal(results[:16], np.minimum(first, second) / np.maximum(abs(second), 2))
    assert np.array_equal(results[16:32], np.append(first[1:], 7) - (first > second) * second[3])
    assert np.array_equal(results[32:], first + values[1:].reshape(4, 16).sum(0) * second)
    assert total == values[:64].sum() and np.array_equal(kept[2:length], first[first < 1])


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
