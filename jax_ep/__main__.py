from jax_ep._tools.cli import main

main()
