import pytest
import torch
import torch.nn.functional as F
from torch import randn, special

INF, NAN = float("inf"), float("nan")
EDGES = torch.tensor([0.0, -0.0, 1e-10, 0.1, -1.0, 1.0, 2.5, -7.0, 200.0, 1e25, INF, -INF, NAN])


def signs(x):
    return torch.where(x.isnan(), 0, 1 / x).sign()


def test_binary_functions_on_every_pair_of_edges(agrees):
    def functions(a, b):
        names = "atan2 hypot copysign fmax fmin logaddexp nextafter heaviside xlogy"
        found = {name: getattr(torch, name)(a, b) for name in names.split()}
        return found | {
            "signs": (signs(a.atan2(b)), signs(a.copysign(b)), b.signbit()),
            "floor": (a // b, a % b, a.div(b, rounding_mode="floor")),
            "logaddexp2": a.logaddexp2(b) + 0.25,  # eager rounds the 0 at (-1, -1) to 1e-8
            "xlog1py": special.xlog1py(a, b),
        }

    pairs = tuple(torch.cartesian_prod(EDGES, EDGES).T.contiguous())
    fires = "atan2_with_signs hypotenuse copy_sign extreme_ignoring_nan logaddexp_without_overflow"
    fires += " next_float step_at_nan x_log_y sign_bit exact_quotient exact_remainder"
    agrees(functions, (randn(5), randn(5)), pairs, fires=fires, rtol=1e-5, atol=1e-44)


def test_unary_functions_keep_their_precision(agrees):
    def functions(x):
        clamped = x.clamp(min=0), x.clamp_max(1)
        return (
            clamped,
            x.angle(),
            x.log1p(),
            x.expm1(),
            F.logsigmoid(x),
            x.sign(),
            x.logit(0.6),
            x.frexp(),
        )

    fires = "log1p_near_zero expm1_near_zero log_sigmoid_tails sign_of_nan logit_odd_eps"
    small = torch.logspace(-12, 1.8, 50)
    examples = randn(4), EDGES, small, -small
    agrees(
        functions,
        *examples,
        fires=f"{fires} mantissa_and_exponent clamp_keeps_infinity angle_of_real",
        rtol=1e-5,
        atol=0,
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_integers(agrees, dtype):
    def functions(a, b):
        count = b % 70
        return {
            "shifts": (a << count, a >> count, a << 3, a >> 3, a >> 7),
            "quotients": (a.div(b, rounding_mode="floor"), a.div(b, rounding_mode="trunc")),
            "divisors": (a.gcd(b), (a % 11).lcm(b % 13)),
            "aliases": (a.divide(b), a.multiply(b > 5), a.greater(b.float())),
        }

    def example(n):
        info = torch.iinfo(dtype)
        a, b = torch.randint(info.min // 2, info.max, (2, n), dtype=dtype)
        return a, (b >> torch.randint(0, info.bits - 1, (n,), dtype=dtype)) | 1

    fires = "arithmetic_shift exact_quotient euclid promote_alias"
    agrees(functions, example(4), example(200), fires=fires)


def test_dtype_views(agrees):
    def views(x):
        bits = x.view(torch.int32)
        return {
            "same width": (bits, (bits ^ 5).view(torch.float32), x.double().view(torch.int64)),
            "narrower": (x.view(torch.uint8), x.half().view(torch.int16), x.view(torch.float16)),
            "wider": (x.view(torch.int64), x.view(torch.float64)),
        }

    edges = torch.cat([EDGES, torch.tensor([1e-42])]).view(-1, 2)
    agrees(views, randn(3, 2), edges, randn(50, 2) * 1e4, fires="reinterpret", rtol=0, atol=0)


LIMITS = {torch.float32: (2e-6, 1e-7), torch.float64: (1e-11, 1e-12)}
FLOATS = [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)]


def in_float64(function, x):
    """Eager float32 is itself off by more than the stated error, so the reference is float64."""
    return function(x) if torch.compiler.is_exporting() else function(x.double()).to(x.dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_functions_are_within_their_stated_error(agrees, dtype):
    names = (
        "gammaln digamma erfc erfcx log_ndtr i0 i0e i1 i1e modified_bessel_k0 modified_bessel_k1 "
        "scaled_modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0"
    )

    def functions(x):
        return {name: in_float64(getattr(special, name), x) for name in names.split()}

    spread = torch.cat([torch.linspace(-8.99, 9, 301), torch.logspace(-20, 1.9, 100)])
    edges = torch.tensor([0.0, 1.0, 2.0, -1.0, -3.0, NAN])
    rtol, atol = LIMITS[dtype]
    fires = "stirling_lgamma series_digamma erfc_tail scaled_erfc log_normal_cdf bessel_i bessel_k"
    examples = (x.to(dtype) for x in (randn(3), spread, edges))
    agrees(functions, *examples, fires=f"{fires} spherical_bessel", rtol=rtol, atol=atol)


@pytest.mark.parametrize("dtype", FLOATS)
def test_inverse_error_functions(agrees, dtype):
    def functions(p):
        return in_float64(special.ndtri, p), in_float64(torch.erfinv, 2 * p - 1)

    tails = torch.cat([torch.logspace(-37, 0, 200), torch.tensor([0, 0.5, 1, 1.5, -1, NAN])])
    examples = (p.to(dtype) for p in (torch.rand(3), torch.rand(300), tails))
    rtol, atol = LIMITS[dtype]
    agrees(functions, *examples, fires="normal_quantile inverse_erf", rtol=rtol, atol=atol)


def test_oscillating_functions(agrees):
    def functions(x):
        names = "bessel_j0 bessel_j1 bessel_y0 bessel_y1 airy_ai"
        return {name: in_float64(getattr(special, name), x) for name in names.split()}

    spread = torch.cat([torch.linspace(-30, 30, 401), torch.logspace(-9, 3, 50)])
    agrees(functions, randn(3), spread, fires="bessel_j bessel_y airy", rtol=1e-5, atol=1e-6)


def test_zeta_and_incomplete_gamma(agrees):
    def functions(a, x):
        a, x = a.double(), x.double()
        found = special.zeta(a, x), x.polygamma(1), (0.37 - x).polygamma(2), a.igamma(x)
        return found, a.igammac(x)

    grid = torch.tensor([0.01, 0.5, 1.0, 1.5, 4.0, 19.0, 60.0])
    pairs = tuple(torch.cartesian_prod(grid, grid).T.contiguous())
    fires = "hurwitz_zeta polygamma_from_zeta incomplete_gamma"
    agrees(functions, (torch.rand(3), torch.rand(3)), pairs, fires=fires, rtol=1e-7, atol=1e-12)


def test_orthogonal_polynomials(agrees):
    def functions(x, n):
        names = [name for name in dir(special) if "_polynomial_" in name]
        return {name: getattr(special, name)(x, n) for name in names}

    examples = [(torch.rand(k).double() * 3 - 1.5, torch.randint(-1, 12, (k,))) for k in (3, 60)]
    agrees(functions, *examples, fires="orthogonal_polynomial", rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_clamp_between_an_integer_and_a_float(agrees, dtype):
    examples = [torch.tensor(values).to(dtype) for values in ([1, 5], [-3, 0, 2.5, 9e6])]
    agrees(lambda x: (x.clamp(0, 2.5), x.clamp(-0.5, 3)), *examples, fires="clamp_between_floats")


def test_clamp_between_bounds_of_different_kinds(agrees):
    def clamp(x):
        n, whole = x.shape[0], x.long()
        by_size = x.clamp(0, n), x.clamp(-n / 2, 1), x.clip(max=n), x.clamp(n, 0.5)
        by_tensor = x.clamp(0, x.max() / 2), x.clone().clamp_(x.min() / 2, 1.5)
        return by_size, by_tensor, whole.clamp(0.5, n), whole.clamp(whole.min() // 2, n)

    agrees(clamp, torch.randn(3, 4) * 5, torch.randn(6, 4) * 5, fires="clamp_at_computed_bounds")
