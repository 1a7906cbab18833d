from eaic_jax.cli.app import run

run()
