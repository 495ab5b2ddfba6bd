package shim

import (
	"fmt"
	"os"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/typeurl/v2"
	"github.com/pelletier/go-toml/v2"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
)

// decodeOptions reads the runtime options that containerd writes to standard input, and
// translates them. It returns nil if the input is empty.
func decodeOptions(input []byte) (*anypb.Any, error) {
	if len(input) == 0 {
		return nil, nil
	}
	options := &anypb.Any{}
	if err := proto.Unmarshal(input, options); err != nil {
		return nil, err
	}
	return translateOptions(options)
}

// translateOptions turns generic options into runc's. CRI sends the handler's
// options table as TOML to any runtime type but runc's own, and the upstream
// service panics on that.
func translateOptions(options *anypb.Any) (*anypb.Any, error) {
	generic := &runtimeoptions.Options{}
	if !options.MessageIs(generic) {
		return options, nil
	}
	if err := options.UnmarshalTo(generic); err != nil {
		return nil, fmt.Errorf("decode the handler's options: %w", err)
	}

	table := generic.GetConfigBody()
	if path := generic.GetConfigPath(); path != "" {
		content, err := os.ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("read the handler's options: %w", err)
		}
		table = content
	}

	runc := &runcoptions.Options{}
	if err := toml.Unmarshal(table, runc); err != nil {
		return nil, fmt.Errorf("decode the handler's options: %w", err)
	}
	return typeurl.MarshalAnyToProto(runc)
}

// runtimeBinary returns the OCI runtime that the translated options name, or "" if they name none.
func runtimeBinary(options *anypb.Any) string {
	runc := &runcoptions.Options{}
	if err := options.UnmarshalTo(runc); err != nil {
		return ""
	}
	return runc.GetBinaryName()
}
