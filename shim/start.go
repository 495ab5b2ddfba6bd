package shim

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"os"

	bootapi "github.com/containerd/containerd/api/runtime/bootstrap/v1"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	ctrshim "github.com/containerd/containerd/v2/pkg/shim"
	"google.golang.org/protobuf/proto"
)

// The shim library implements the "start" command only for containerd 2.3 and later,
// so this file implements the command for every version.

// legacyTaskAPIVersion is the newest task API version that containerd 1.7 accepts. It is also used
// for containerd 2.0 to 2.2, because the shim cannot distinguish those releases from 1.7. With this
// version, containerd runs "start" and "delete" for each container instead of once for each pod.
const legacyTaskAPIVersion = 2

// addressFile holds the address of the shim's task socket. "start" writes the file in the bundle.
// containerd 1.7 reads the file to reconnect to the shim after containerd has restarted.
const addressFile = "address"

// socketDirLink is a symbolic link in the bundle to the directory of the shim's sockets. The
// shim library in the long-running shim process follows the link to remove those sockets.
const socketDirLink = "s"

// startFlags are the command-line flags that containerd passes to "start".
type startFlags struct {
	namespace string
	id        string
	address   string
	debug     bool
}

// parseStartFlags parses the shim's arguments, and reports whether the command is "start".
func parseStartFlags(args []string) (flags startFlags, isStart bool) {
	set := flag.NewFlagSet("start", flag.ContinueOnError)
	set.SetOutput(io.Discard)
	set.StringVar(&flags.namespace, "namespace", "", "")
	set.StringVar(&flags.id, "id", "", "")
	set.StringVar(&flags.address, "address", "", "")
	set.BoolVar(&flags.debug, "debug", false, "")
	set.String("publish-binary", "", "")
	set.String("bundle", "", "")
	err := set.Parse(args)
	return flags, err == nil && set.Arg(0) == "start"
}

// start implements the "start" command, whose working directory is the bundle. It must print
// only the reply, because containerd parses stdout and stderr together.
func start(ctx context.Context, upstream ctrshim.Shim, flags startFlags, stdin io.Reader, stdout io.Writer) error {
	input, err := io.ReadAll(stdin)
	if err != nil {
		return err
	}
	params, usesBootstrapAPI, err := bootstrapParams(flags, input)
	if err != nil {
		return err
	}

	if dir := params.GetSocketDir(); dir != "" {
		err := os.Symlink(dir, socketDirLink)
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	result, err := upstream.Start(namespaces.WithNamespace(ctx, flags.namespace), params)
	if err != nil {
		return err
	}
	if err := os.WriteFile(addressFile, []byte(result.GetAddress()), 0o600); err != nil {
		return err
	}

	if !usesBootstrapAPI {
		result.Version = legacyTaskAPIVersion
	}
	// Every containerd version accepts a JSON reply.
	return json.NewEncoder(stdout).Encode(map[string]any{
		"version":  result.GetVersion(),
		"address":  result.GetAddress(),
		"protocol": result.GetProtocol(),
	})
}

// bootstrapParams decodes the input of "start" and translates the runtime options in it.
// containerd 2.3 and later send bootstrap parameters. Older versions send only the runtime options.
func bootstrapParams(flags startFlags, input []byte) (params *bootapi.BootstrapParams, usesBootstrapAPI bool, err error) {
	params = &bootapi.BootstrapParams{}
	decodeErr := proto.Unmarshal(input, params)
	// The input of an older containerd can also decode without an error, so compare the ID and namespace too.
	matchesFlags := params.GetInstanceID() == flags.id && params.GetNamespace() == flags.namespace
	if decodeErr != nil || !matchesFlags {
		params, err = legacyBootstrapParams(flags, input)
		return params, false, err
	}

	for _, extension := range params.GetExtensions() {
		translated, err := translateOptions(extension.GetValue())
		if err != nil {
			return nil, true, err
		}
		extension.Value = translated
	}
	return params, true, nil
}

// legacyBootstrapParams builds the parameters for a containerd older than 2.3 from the flags,
// the environment, and the runtime options in input.
func legacyBootstrapParams(flags startFlags, input []byte) (*bootapi.BootstrapParams, error) {
	params := &bootapi.BootstrapParams{
		InstanceID:             flags.id,
		Namespace:              flags.namespace,
		ContainerdGrpcAddress:  flags.address,
		ContainerdTtrpcAddress: os.Getenv("TTRPC_ADDRESS"),
	}
	if flags.debug {
		params.LogLevel = bootapi.LogLevel_LOG_LEVEL_DEBUG
	}
	options, err := decodeOptions(input)
	if err != nil {
		return nil, fmt.Errorf("read the input of start: %w", err)
	}
	if options == nil {
		return params, nil
	}
	return params, params.AddExtension(options)
}
