"""What carries out the operations, on plain tensors and without autograd. Not part of the public interface."""
