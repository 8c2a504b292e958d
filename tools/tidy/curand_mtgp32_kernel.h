// Clang's CUDA wrapper includes this header of cuRAND, which the SDK does not have or need.
