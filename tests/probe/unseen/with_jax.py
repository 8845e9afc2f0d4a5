"""Exports, pickles, compiles and inspects jitted functions."""

import copy
import functools
import inspect
import pickle
import threading
import weakref

import cloudpickle
import jax
import jax.numpy as jnp
from jax import export


def double(x, scale: float = 2.0):
    """Scale it."""
    return scale * x


@jax.pmap
def spread(x):
    return x + 1


x = jnp.arange(3.0)
fast = jax.jit(double)
for name in ("lower", "trace"):
    inspect.getattr_static(fast, name)
print(isinstance(fast, jax.stages.Wrapped), fast.__class__, fast.__name__, fast.__doc__, inspect.signature(fast))
print(fast.__wrapped__ is double, sorted(vars(fast)), repr(fast).split(" at ")[0], inspect.getsource(fast))
print(inspect.signature(jax.jit), jax.jit.__name__, weakref.ref(fast)() is fast, inspect.isfunction(spread))
fast.note = "mine"
print(fast.note, functools.wraps(fast)(lambda: 0).__name__, copy.deepcopy(fast)(x), spread(x[None]))
pickled = cloudpickle.dumps(fast) + pickle.dumps(spread)
print(b"autotune" in pickled, pickle.loads(pickled)(x))
exported = export.export(jax.jit(lambda x: fast(x) + jax.lax.scan(lambda c, y: (c + y, y), 0.0, x)[0]))(x)
print(exported.mlir_module(), exported.call(x))
print(jax.make_jaxpr(fast)(x), fast.lower(x).compile()(x), jax.vmap(fast)(x), jax.grad(lambda y: fast(y).sum())(x))
donating = jax.jit(double, donate_argnums=0)
with jax.transfer_guard("disallow"):
    for _ in range(20):
        x = donating(x)
print(x, fast._cache_size(), [thread.name for thread in threading.enumerate()])
