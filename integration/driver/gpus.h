// The simulated GPUs, as integration/node has them. Like the real libraries,
// the stand-ins know only those whose nodes the kernel lets them open.
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#define GPU_COUNT 4

static const struct card {
	char letter;
	unsigned bus, minor;
} cards[GPU_COUNT] = {{'a', 0x17, 2}, {'b', 0x31, 3}, {'c', 0xb1, 0}, {'d', 0xca, 1}};

// With no driver behind a node, an open that is allowed fails with ENXIO.
static int opens(const char *format, unsigned number)
{
	char path[64];
	snprintf(path, sizeof path, format, number);
	int fd = open(path, O_RDWR);
	if (fd >= 0)
		return close(fd) == 0;
	return errno == ENXIO || errno == ENODEV;
}
