"""What stands in for Metal's compiler, and proof that each check can fail."""

import mlx.core as mx
import pytest

from mlx_mlm.ops.metal.loss_rows import loss_rows
from tests.ops.metal.cases import Rows
from tests.ops.metal.checks import check_source, needs_clang
from tests.ops.metal.emulator import real_metal_kernel
from tests.ops.metal.generated import KernelError, exported
from tests.ops.metal.samples import edited_product, functions, product

pytestmark = needs_clang


def generated(rows, size, gradient=True):
    arrays = Rows.random(rows, size, mx.bfloat16).arrays()
    return exported(lambda *arrays: loss_rows(*arrays, 0.1, gradient)[:2], *arrays).source


def before(line, addition):
    return lambda source: source.replace(line, f"{addition}\n{line}", 1)


@pytest.mark.parametrize(("rows", "size", "gradient"), [(1, 7, True), (7, 8, False), (8, 7, True), (8, 8, True)])
def test_address_spaces_are_right_for_small_and_large_inputs(rows, size, gradient, install):
    install()
    source = generated(rows, size, gradient)
    assert f"const {'constant' if rows < 8 else 'device'} int32_t* ids" in source
    assert f"const {'constant' if size < 8 else 'device'} float* bias" in source
    check_source(source)


def test_a_device_pointer_to_an_input_is_refused_only_when_the_input_is_small(install):
    install(edit=before("const int target", "const device int* alias = ids; (void)alias;"))
    check_source(generated(8, 8))
    with pytest.raises(KernelError, match=r"cannot initialize a variable|changes address space"):
        check_source(generated(7, 8))


@pytest.mark.parametrize("memory", ["losses", "peaks"])
def test_a_pointer_without_an_address_space_is_refused(memory, install):
    install(edit=before("const int target", f"float* alias = {memory}; (void)alias;"))
    with pytest.raises(KernelError, match="no address space"):
        check_source(generated(8, 8))


def product_source(old="", new="", dtype=mx.bfloat16):
    matrices = mx.zeros((2, 8, 8), dtype)
    return exported(edited_product(real_metal_kernel, old, new), matrices, matrices).source


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=str)
def test_a_kernel_with_helpers_and_matrices_passes(dtype):
    check_source(product_source(dtype=dtype))


def test_a_kernel_with_every_function_and_no_template_passes():
    check_source(exported(lambda values: functions(real_metal_kernel, values), mx.zeros(32)).source)


def test_the_sources_of_a_custom_gradient_are_recorded(kernel_sources):
    op = mx.custom_function(lambda x: product(mx.fast.metal_kernel, x, x, 1.0))
    op.vjp(lambda x, cotangent, _: product(mx.fast.metal_kernel, x.astype(mx.float16), x.astype(mx.float16), 1.0))
    mx.grad(lambda x: op(op(x)).sum())(mx.zeros((2, 8, 8)))
    assert kernel_sources == {product_source(dtype=mx.float32), product_source(dtype=mx.float16)}


# Text is added before one of these.
PROGRAM, HELPER, TEMPLATE, KERNEL = "struct Place", "return Place{", "float2 pair;", "const Place place"

ALLOWED = {
    PROGRAM: """
        // A comment may say goto, float* or long long.
        struct Sum {
          static constant constexpr int COUNT = 2;
          float4 parts[COUNT];
          const device float* from;
          void add(float4 part) thread { parts[0] += part; }
        };
        float2 multiply_add(float2 a, float2 b, float2 c) { return a * b + c; }  // The emulator has one too.
        float2 square_plus(float2 a) { return multiply_add(a, a, a); }
        template <typename U, int N>
        void clear(thread U (&values)[N], thread float others[2], device U const* from) { values[0] = U(others[0]); }
    """,
    KERNEL: """
        const int local = 3, global = SIDE * local & 1, steps[2] = {1, 2};
        threadgroup float4 wide[2][4];
        wide[0][1] = float4(*reinterpret_cast<const device vec<T, 4>*>(left)) * float(sizeof(T) * global);
        wide[0][0] += wide[0][1] * wide[1][0][2] + Limits<float>::finite_min;
        float4 sum4 = metal::max(wide[0][0], wide[0][1]);
        if (member < 32) { threadgroup int nested; nested = as_type<int>(sum4.x) + steps[0]; }
        if constexpr (sizeof(T) == 1) { static_assert(sizeof(T) == 1, "left out"); }
    """,
}


@pytest.mark.parametrize("place", ALLOWED)
def test_what_only_looks_like_a_fault_passes(place):
    check_source(product_source(place, ALLOWED[place] + place))


NO_SPACE = "no address space"
FAULTS = {
    "constexpr without constant": (PROGRAM, "constexpr int LANES = 32;", "must reside in constant address space"),
    "a mutable global": (PROGRAM, "device int counter = 0;", "must reside in constant address space"),
    "a static local": (HELPER, "static int calls = 0;", "static"),
    "a threadgroup array in a helper": (HELPER, "threadgroup float spare[4];", "local address space"),
    "a threadgroup array in a template": (TEMPLATE, "threadgroup T spare[4];", "local address space"),
    "a variable named half": (KERNEL, "const int half = 4;", "cannot combine with previous"),
    "threadgroup memory passed as device": (KERNEL, "stage(lefts, rights, factor, 0);", "no matching function"),
    "a cast to another space": (KERNEL, "reinterpret_cast<thread T*>(result)[0] = T(0);", "not allowed"),
    "a write to an input": (KERNEL, "left[0] = T(0);", "read-only"),
    "a bare pointer": (KERNEL, "float own[2]; const float* alias = own;", NO_SPACE),
    "a bare reference": (PROGRAM, "template <typename U> void set(vec<U, 2>& pair) {}", NO_SPACE),
    "a bare reference to a struct": (KERNEL, "Place own{}; Place& alias = own;", NO_SPACE),
    "a bare reference to an array": (PROGRAM, "void set(float (&values)[2]) {}", NO_SPACE),
    "a bare array parameter": (PROGRAM, "void set(int count, float values[2]) {}", NO_SPACE),
    "a bare cast": (KERNEL, "float2 own(0.0f); reinterpret_cast<int2&>(own).x = 1;", NO_SPACE),
    "a lambda": (KERNEL, "auto twice = [&](int a) { return 2 * a; };", "has a lambda"),
    "goto": (HELPER, "goto end; end:", "has goto"),
    "long long": (KERNEL, "const long long wide = 1;", "has long long"),
    "a literal of long long": (KERNEL, "const ulong wide = 1ull << 40;", "has long long"),
    "text that is not ASCII": (KERNEL, "// 8 × 8\n", "not ASCII"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_metal_would_not_build_is_refused(fault):
    place, addition, message = FAULTS[fault]
    with pytest.raises(KernelError, match=f"(error|line).*{message}"):
        check_source(product_source(place, addition + place))
