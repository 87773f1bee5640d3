from jax_ep._cli import main

main()
