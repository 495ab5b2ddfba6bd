package install

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/install/confedit"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/socket"
)

// planGpuguardConfig edits gpuguard's own config in the draft. It then edits logind's config, because
// the shutdown delay that logind must allow comes from gpuguard's config.
func (p *Plan) planGpuguardConfig() error {
	if p.opts.Remove {
		return nil
	}

	// At this point the draft has only the operator's own lines.
	operatorConfig, err := p.parseDraftConfig()
	if err != nil {
		return err
	}
	settings, err := p.requiredSettings(operatorConfig)
	if err != nil {
		return err
	}
	for _, setting := range settings {
		key, value, err := parseSetting(setting)
		if err != nil {
			return err
		}
		if err := p.setConfigValue(key, value); err != nil {
			return fmt.Errorf("cannot set %s: %w", key, err)
		}
	}

	planned, _ := p.parseDraftConfig()
	current, _ := config.Parse([]byte(p.draft[p.layout.ConfigFile].before.text))
	p.servicesNeedRestart = startupSettingsDiffer(planned, current)

	delaysShutdown := p.opts.enables(Checkpoint) && planned.Checkpoint.Mode != config.Off && planned.Notices.Shutdown
	if !delaysShutdown {
		return nil
	}
	return raiseLogindDelay(p.draft, p.layout.SystemdDirs, planned.Notices.ShutdownTime.Duration)
}

// startupSettingsDiffer reports whether two configs differ in a setting that the agent and the gate
// read only at startup.
func startupSettingsDiffer(a, b config.Config) bool {
	return a.Containerd.Address != b.Containerd.Address ||
		a.UpstreamSocket() != b.UpstreamSocket() ||
		a.Log != b.Log
}

// requiredSettings returns the settings, as "table.key=value", that the options and the node's layout
// require in addition to the operator's config. The --set values come last, and so override the others.
func (p *Plan) requiredSettings(operatorConfig config.Config) ([]string, error) {
	var settings []string
	for _, feature := range Features {
		if !p.opts.enables(feature) {
			settings = append(settings, fmt.Sprintf("%s.mode=%s", feature, config.Off))
		} else if p.opts.Mode != "" {
			settings = append(settings, fmt.Sprintf("%s.mode=%s", feature, p.opts.Mode))
		}
	}

	// If containerd is not running, its socket is only a guess, which must not override an address
	// that the operator has set.
	daemon := p.layout.Containerd
	configuredAddress := operatorConfig.Containerd.Address
	keepAddress := daemon.Process == 0 && configuredAddress != defaultSocket
	if !keepAddress && socket.Path(configuredAddress) != daemon.Socket {
		settings = append(settings, "containerd.address="+daemon.Socket)
	}

	upstream, err := p.requiredUpstream(operatorConfig.Reserve.Upstream)
	if err != nil {
		return nil, err
	}
	if upstream != "" {
		p.addNote("kubelet's images came from %s, so the gate passes its calls there.", upstream)
		settings = append(settings, "reserve.upstream="+upstream)
	}
	return append(settings, p.opts.Settings...), nil
}

// requiredUpstream returns the value to write to reserve.upstream, or "" if none is needed. If kubelet
// used a separate image service before the gate, such as SOCI, the gate must forward to that service.
func (p *Plan) requiredUpstream(configured string) (string, error) {
	if !p.opts.enables(Reserve) {
		return "", nil
	}
	previous := socket.Path(p.record.ImageEndpoint)
	if previous == "" || previous == p.layout.Containerd.Socket || previous == socket.Path(configured) {
		return "", nil
	}
	if configured != "" {
		return "", fmt.Errorf("kubelet pulls through %s, but reserve.upstream in %s is %s; make them agree",
			previous, p.layout.ConfigFile, configured)
	}
	return previous, nil
}

// parseSetting splits "table.key=value" into its key and its value in TOML syntax.
func parseSetting(setting string) (confedit.Key, string, error) {
	_, value, hasValue := strings.Cut(setting, "=")
	key := confedit.Key(strings.Split(settingName(setting), "."))
	if !hasValue || len(key) < 2 {
		return nil, "", fmt.Errorf("--set %q is not of the form table.key=value", setting)
	}

	// Numbers, lists and booleans have the same syntax in JSON and in TOML. Anything else is a string.
	value = strings.TrimSpace(value)
	if !json.Valid([]byte(value)) {
		quoted, _ := json.Marshal(value)
		value = string(quoted)
	}
	return key, value, nil
}

// setConfigValue sets a key of gpuguard's config in the draft, and verifies that the config is still valid.
func (p *Plan) setConfigValue(key confedit.Key, value string) error {
	err := p.draft.change(PartGpuguard, p.layout.ConfigFile, "", func(text string) (string, error) {
		return confedit.Set(text, key, value)
	})
	if err != nil {
		return err
	}
	_, err = p.parseDraftConfig()
	return err
}

// parseDraftConfig returns gpuguard's config as it is in the draft.
func (p *Plan) parseDraftConfig() (config.Config, error) {
	file, err := p.draft.read(p.layout.ConfigFile)
	if err != nil {
		return config.Config{}, err
	}
	cfg, err := config.Parse([]byte(file.text))
	if err != nil {
		return cfg, fmt.Errorf("%s: %w", p.layout.ConfigFile, err)
	}
	return cfg, nil
}
