"""The op API: a light client that sends ops, and needs no JAX. `outboard` exports its names."""
