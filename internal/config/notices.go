package config

import (
	"fmt"
	"net/url"
	"time"

	"github.com/gpuguard/gpuguard/internal/units"
)

// Cloud is a cloud provider whose metadata service gives notice before it stops a machine.
type Cloud string

// The values of notices.cloud.
const (
	// CloudAuto detects the provider from the machine's DMI files.
	CloudAuto  Cloud = "auto"
	CloudNone  Cloud = "none"
	CloudGCP   Cloud = "gcp"
	CloudAWS   Cloud = "aws"
	CloudAzure Cloud = "azure"
)

// Drain selects the pods that the agent evicts for a notice.
type Drain string

// The values of notices.drain.
const (
	DrainAll     Drain = "all"
	DrainOptedIn Drain = "opted-in"
	DrainOff     Drain = "off"
)

const maxNoticeTime = 48 * time.Hour

// Notices configures the agent's sources of notices, and its drain.
type Notices struct {
	Cloud Cloud `toml:"cloud" json:"cloud"`
	// Endpoint replaces the address of the cloud's metadata service.
	Endpoint string `toml:"endpoint" json:"endpoint"`
	Shutdown bool   `toml:"shutdown" json:"shutdown"`
	Pressure bool   `toml:"pressure" json:"pressure"`
	Drain    Drain  `toml:"drain" json:"drain"`

	// Some notices do not state a deadline. These settings give the time from such a notice to its deadline.
	ShutdownTime       units.Duration `toml:"shutdown_time"        json:"shutdown_time"`
	GCPPreemptionTime  units.Duration `toml:"gcp_preemption_time"  json:"gcp_preemption_time"`
	GCPMaintenanceTime units.Duration `toml:"gcp_maintenance_time" json:"gcp_maintenance_time"`
	AWSScaleInTime     units.Duration `toml:"aws_scale_in_time"    json:"aws_scale_in_time"`
}

func defaultNotices() Notices {
	return Notices{
		Cloud:              CloudAuto,
		Shutdown:           true,
		Pressure:           true,
		Drain:              DrainAll,
		ShutdownTime:       units.Duration{Duration: 90 * time.Second},
		GCPPreemptionTime:  units.Duration{Duration: 30 * time.Second},
		GCPMaintenanceTime: units.Duration{Duration: time.Hour},
		AWSScaleInTime:     units.Duration{Duration: 2 * time.Minute},
	}
}

func (n Notices) validate() error {
	return firstError(
		checkOneOf("notices.cloud", n.Cloud, []Cloud{CloudAuto, CloudNone, CloudGCP, CloudAWS, CloudAzure}),
		checkOneOf("notices.drain", n.Drain, []Drain{DrainAll, DrainOptedIn, DrainOff}),
		checkEndpoint(n.Endpoint),
		checkNoticeTime("notices.shutdown_time", n.ShutdownTime),
		checkNoticeTime("notices.gcp_preemption_time", n.GCPPreemptionTime),
		checkNoticeTime("notices.gcp_maintenance_time", n.GCPMaintenanceTime),
		checkNoticeTime("notices.aws_scale_in_time", n.AWSScaleInTime),
	)
}

func checkEndpoint(endpoint string) error {
	if endpoint != "" && !isHTTPBaseURL(endpoint) {
		return fmt.Errorf("notices.endpoint: %q is not an address such as http://[fd00:ec2::254]", endpoint)
	}
	return nil
}

// isHTTPBaseURL reports whether text is an HTTP or HTTPS URL that a path can be appended to.
func isHTTPBaseURL(text string) bool {
	parsed, err := url.Parse(text)
	if err != nil {
		return false
	}
	isHTTP := parsed.Scheme == "http" || parsed.Scheme == "https"
	return isHTTP && parsed.Host != "" && parsed.RawQuery == "" && parsed.Fragment == ""
}

func checkNoticeTime(key string, d units.Duration) error {
	if d.Duration == 0 || d.Duration > maxNoticeTime {
		return fmt.Errorf("%s: %s must be more than 0 and at most 48h", key, d)
	}
	return nil
}
