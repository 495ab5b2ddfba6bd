package source

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/gpuguard/gpuguard/internal/config"
)

const (
	dmiDir = "/sys/class/dmi/id"
	// azureAssetTag is the DMI chassis asset tag of every Azure VM.
	azureAssetTag = "7783-7084-3265-9085-8269-3286-77"
)

// detectCloud identifies the cloud from the DMI files in dir. It never probes the
// metadata address, because outside a cloud any host could answer at that address.
func detectCloud(dir string) config.Cloud {
	field := func(name string) string {
		text, _ := os.ReadFile(filepath.Join(dir, name))
		return strings.TrimSpace(string(text))
	}
	switch {
	// The product name is not guaranteed, so check the serial number too.
	case field("product_name") == "Google Compute Engine", strings.HasPrefix(field("product_serial"), "GoogleCloud-"):
		return config.CloudGCP
	// Older instance types, which run on Xen, name Amazon only in the product version.
	case field("sys_vendor") == "Amazon EC2", strings.HasSuffix(field("product_version"), ".amazon"):
		return config.CloudAWS
	case field("chassis_asset_tag") == azureAssetTag:
		return config.CloudAzure
	default:
		return config.CloudNone
	}
}

func cloudFeeds(cloud config.Cloud, cfg config.Notices) []feed {
	metadata := newMetadataClient(cfg.Endpoint)
	switch cloud {
	case config.CloudGCP:
		return gcpFeeds(metadata, cfg)
	case config.CloudAWS:
		return awsFeeds(metadata, cfg)
	case config.CloudAzure:
		return azureFeeds(metadata)
	default:
		return nil
	}
}
