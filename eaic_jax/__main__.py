from eaic_jax.cli.app import main

main()
