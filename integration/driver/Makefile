# A stand-in for NVIDIA's user-space driver, in two versions, under $(OUT).
VERSIONS := 570.10.01 580.20.02
NVML_H := $(shell go list -m -f '{{.Dir}}' github.com/NVIDIA/go-nvml)/pkg/nvml
CFLAGS := -O1 -Wall -Werror -Wno-deprecated-declarations -isystem '$(NVML_H)' -DNVML_NO_UNVERSIONED_FUNC_DEFS

all: $(VERSIONS:%=$(OUT)/%/usr/bin/nvidia-smi)

# Debian's loader does not look in /usr/lib64, so there only its cache leads to the libraries.
$(OUT)/%/usr/bin/nvidia-smi: nvml.c cuda.c smi.c gpus.h Makefile
	mkdir -p $(@D) $(OUT)/$*/usr/lib64
	$(CC) $(CFLAGS) -DVERSION='"$*"' -shared -fPIC -Wl,-soname,libnvidia-ml.so.1 -o $(OUT)/$*/usr/lib64/libnvidia-ml.so.$* nvml.c
	$(CC) $(CFLAGS) -shared -fPIC -Wl,-soname,libcuda.so.1 -o $(OUT)/$*/usr/lib64/libcuda.so.$* cuda.c
	ln -sf libnvidia-ml.so.$* $(OUT)/$*/usr/lib64/libnvidia-ml.so.1
	ln -sf libcuda.so.$* $(OUT)/$*/usr/lib64/libcuda.so.1
	$(CC) $(CFLAGS) -o $@ smi.c $(OUT)/$*/usr/lib64/libnvidia-ml.so.1 -ldl
