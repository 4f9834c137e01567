import os

# Test processes whose idle threads spin slow each other down threefold.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Otherwise each process that uses inductor first starts several others, to try the CPU's vector instructions.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
