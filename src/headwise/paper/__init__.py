"""The paper's Algorithm 1 beyond `recover`: with proofs, through files, and on its tables."""
