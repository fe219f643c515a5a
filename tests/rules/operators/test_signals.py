import torch
from torch import fft, randn


def pairs(*shape):
    return randn(*shape, 2), randn(*shape, 2)


def test_complex_arithmetic(agrees):
    def functions(a, b):
        z, w, x = torch.view_as_complex(a), torch.view_as_complex(b), a[..., 0]
        names = "exp log sqrt rsqrt sin cos tan sinh cosh tanh sigmoid sgn angle reciprocal isnan"
        return {name: getattr(z, name)() for name in names.split()} | {
            "mixed": (z * x, x / z, z + 2, 1j - z, z.add(w, alpha=2j), z / w, z * 0.5j, x * 1j),
            "powers": (z**2, z**w, 2**z, z**0.5),
            "conjugate": (z.conj() * w, z.conj().imag + 0, z.conj_physical()),
            "casts": (x.to(torch.cfloat), z.to(torch.cdouble), z == z[:1], z.norm(dim=1)),
            "joined": (torch.complex(x, x[:1]), torch.polar(x[:1], x)),
        }

    fires = "complex_function complex_arithmetic complex_power complex_equality complex_cast"
    agrees(functions, pairs(2, 3), pairs(5, 4), fires=f"{fires} complex_norm join_broadcast")


def test_complex_layout_and_products(agrees):
    def functions(a, b):
        z, w, x = torch.view_as_complex(a), torch.view_as_complex(b), a[..., 0]
        edited = torch.zeros_like(z)
        edited[:, 1:] = w[:1, :-1]
        edited[0] = 2 + 1j
        square = z.mH @ z + torch.eye(3)
        return {
            "edited": edited,
            "moved": (z[:, [2, 0]], z.unsqueeze(-1).repeat(1, 1, 2), z.cumsum(-1), z.flip(0)),
            "cut": (z.chunk(2, -1), z.unbind(1), z.split([1, 2], 1), torch.cat([z, x], -1)),
            "chosen": (torch.where(x > 0, z, 0), z.masked_fill(x > 0, 1j), torch.ones_like(z)),
            "reduced": (z.sum(), z.mean(-1), z.sum(0, keepdim=True), square.diagonal().sum()),
            "products": (torch.einsum("ni,nj,nk->ijk", z, w, z), z.T.mm(w), z.mv(w[0])),
            "solved": (square.inverse(), torch.linalg.solve(square, w.T)),
        }

    fires = "each_part complex_pieces complex_ones complex_copy complex_cat"
    fires += " complex_einsum complex_product"
    agrees(functions, pairs(2, 3), pairs(5, 3), fires=fires, atol=1e-4)


def test_transforms_at_dynamic_sizes(agrees):
    def transforms(x):
        h, w = x.shape[-2:]
        return {
            "real": fft.irfft2(fft.rfft2(x, norm="ortho") * fft.rfftfreq(w), (h, w), norm="ortho"),
            "padded": fft.irfft(fft.rfft(x, 2 * w) ** 2, 2 * w)[..., :w],
            "shifted": fft.ifftshift(fft.fftshift(fft.fft2(x), 1) * fft.fftfreq(w)),
            "windows": (torch.hann_window(w), torch.blackman_window(h, False)),
            "grid": (torch.linspace(-1, 1, w), torch.triu_indices(h, w, 1)),
        }

    fires = "inverse_real_transform roll_by_size frequencies_any_length window_any_length"
    fires += " linspace_any_length triangle_any_size"
    agrees(transforms, randn(2, 4, 6), randn(2, 7, 9), randn(2, 1, 2), fires=fires, atol=1e-4)


def test_short_time_transforms(agrees):
    def transforms(x):
        window, ones = torch.hann_window(12), torch.ones(15)
        z = x.stft(16, 4, 12, window, normalized=True, return_complex=True)
        both = x[0].stft(15, 5, window=ones, center=False, onesided=False, return_complex=True)
        return {
            "forward": (z, both),
            "inverse": (z * z.abs()).istft(16, 4, 12, window, normalized=True),
            "length": z.istft(16, 4, 12, window, length=x.shape[-1]),
            "complex": both.istft(15, 5, window=ones, center=False, return_complex=True),
        }

    fires = "short_time_transform overlap_add istft_to_dynamic_length"
    agrees(transforms, randn(2, 40), randn(3, 67), randn(1, 17), fires=fires, atol=1e-4)
