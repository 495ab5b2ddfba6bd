package source

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/gpuguard/gpuguard/internal/config"
)

const (
	dmiDir = "/sys/class/dmi/id"
	// azureAssetTag is the same on every Azure machine.
	azureAssetTag = "7783-7084-3265-9085-8269-3286-77"
)

// detectCloud tells the cloud from the firmware's tables. It never probes: off a
// cloud, the metadata address may be anybody's.
func detectCloud(dmi string) config.Cloud {
	field := func(name string) string {
		text, _ := os.ReadFile(filepath.Join(dmi, name))
		return strings.TrimSpace(string(text))
	}
	switch {
	// The product name is not guaranteed.
	case field("product_name") == "Google Compute Engine", strings.HasPrefix(field("product_serial"), "GoogleCloud-"):
		return config.CloudGCP
	// The older instances, on Xen, have Amazon's name only in their version.
	case field("sys_vendor") == "Amazon EC2", strings.HasSuffix(field("product_version"), ".amazon"):
		return config.CloudAWS
	case field("chassis_asset_tag") == azureAssetTag:
		return config.CloudAzure
	default:
		return config.CloudNone
	}
}

func cloudFeeds(cloud config.Cloud, settings config.Notices) []feed {
	service := newMetadataClient(settings.Endpoint)
	switch cloud {
	case config.CloudGCP:
		return gcpFeeds(service, settings)
	case config.CloudAWS:
		return awsFeeds(service, settings)
	case config.CloudAzure:
		return azureFeeds(service)
	default:
		return nil
	}
}
