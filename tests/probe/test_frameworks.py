"""Unedited scripts under the real frameworks: the count of steps is checked against the truth."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.conftest import cli_json

JAX = "import jax, jax.numpy as jnp\nw = jnp.ones((64, 64))\n"
KERAS = """
    import os; os.environ["KERAS_BACKEND"] = "%s"
    import keras, numpy as np
    model = keras.Sequential([keras.layers.Dense(8), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    x, y = np.ones((240, 4)), np.ones((240, 1))
    model.fit(x, y, batch_size=2, epochs=2, validation_data=(x[:8], y[:8]), verbose=0)
"""
STYLES = {
    "jax-donation-and-evaluation": (
        """
        import functools, pickle
        @functools.partial(jax.jit, donate_argnums=0)
        def train(w): return jnp.tanh(w @ w)
        @jax.jit
        def evaluate(w): return w.sum()
        assert train.lower(w).compile() and train.__name__ == "train" and jax.grad(evaluate)(w).shape == w.shape
        for step in range(240):
            w = train(w)
            if step % 80 == 79:
                for _ in range(5): evaluate(w).item()
        """,
        "calls of train",
    ),
    "jax-several-functions": (
        """
        class Trainer:
            @jax.jit(static_argnums=0)
            def update(self, w, g): return w - 0.1 * g
        trainer, inner = Trainer(), jax.jit(lambda w: (w @ w).mean())
        @jax.jit
        def gradient(w, key): return jax.grad(inner)(w), jax.random.split(key)[0]
        key = jax.random.key(0)
        for _ in range(240):
            g, key = gradient(w, key)
            w = trainer.update(w, g)
        """,
        "calls of gradient + update",
    ),
    "jax-scan": (
        """
        def body(w, _): return jnp.tanh(w @ w), w.sum()
        for _ in range(240): w, losses = jax.lax.scan(body, w, length=5)
        """,
        "calls of scan(body)",
    ),
    "jax-flax-optax": (
        """
        import optax
        from flax import nnx
        model = nnx.Linear(64, 1, rngs=nnx.Rngs(0)); optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
        @nnx.jit
        def train(model, optimizer, x): optimizer.update(model, nnx.grad(lambda m: (m(x) ** 2).mean())(model))
        for _ in range(240): train(model, optimizer, w)
        """,
        "calls of train",
    ),
    "jax-equinox": (
        """
        import equinox as eqx
        model = eqx.nn.MLP(64, 1, 8, 1, key=jax.random.key(0))
        @eqx.filter_jit(donate="all-except-first")
        def train(x, model):
            slopes = eqx.filter_grad(lambda m: (jax.vmap(m)(x) ** 2).mean())(model)
            return eqx.apply_updates(model, jax.tree.map(lambda slope: -0.01 * slope, slopes))
        for _ in range(240): model = train(w, model)
        """,
        "calls of train",
    ),
    "gradient-tape": (
        """
        import tensorflow as tf
        v = tf.Variable(tf.ones((32, 32)))
        loss = tf.function(lambda: tf.reduce_mean(v @ v))
        @tf.function
        def train():
            with tf.GradientTape() as tape: value = loss()
            v.assign_sub(0.01 * tape.gradient(value, v))
        for _ in range(240): train()
        """,
        "calls of train",
    ),
    "keras-tensorflow": (KERAS % "tensorflow", "calls of "),
    "keras-jax": (KERAS % "jax", "calls of "),
    "keras-torch": (KERAS % "torch", "calls of backward"),
}


@pytest.mark.parametrize("style", STYLES)
def test_steps_are_counted(style, tmp_path):
    source, counted = STYLES[style]
    if style == "keras-torch":
        pytest.importorskip("lightning_utilities", reason="the PyTorch tests need `make test TORCH=1`")
    (tmp_path / "train.py").write_text(JAX * style.startswith("jax") + textwrap.dedent(source))
    measured = cli_json("measure", "train.py")
    assert measured["counted"].startswith(counted)
    assert measured["steps"] == 240


def test_a_step_ends_when_its_work_is_done_not_when_it_is_dispatched(tmp_path):
    source = """
        import time, jax, jax.numpy as jnp
        from autotune.probe.completion import wait_of
        work = jax.jit(lambda w: jax.lax.fori_loop(0, 60, lambda _, w: jnp.tanh(w @ w), w), donate_argnums=0)
        w = work(jnp.ones((600, 600))); wait_of(w).until_ready()
        w = work(w); wait = wait_of(w).until_ready
        later = work(w)  # takes the first result's buffer
        assert w.is_deleted() and not wait.__self__.is_ready()
        wait()
        assert not later.is_ready()
        with jax.set_mesh(jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))):
            sharded = work(jax.device_put(later, jax.P("rows")))
            wait_of(sharded).until_ready()
        assert len(sharded.devices()) == 2 and sharded.addressable_data(0).is_ready()
    """
    env = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    subprocess.run([sys.executable, "-c", textwrap.dedent(source)], check=True, env=env)


def test_the_marker_does_nothing_in_a_plain_run_and_imports_only_the_standard_library():
    source = """
        import sys
        before = set(sys.modules)
        import autotune, threading
        autotune.step()
        assert threading.active_count() == 1
        import autotune.probe.hooks, autotune.probe.channel, autotune.probe.jax_calls
        assert {name.partition(".")[0] for name in set(sys.modules) - before} <= {"autotune", *sys.stdlib_module_names}
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(source)], check=True)
