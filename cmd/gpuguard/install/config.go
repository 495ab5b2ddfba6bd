package install

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/install/confedit"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/socket"
)

// planGpuguardConfig edits gpuguard's own file, and then logind's, which depends on it.
func (p *Plan) planGpuguardConfig() error {
	if p.opts.Remove {
		return nil
	}
	own, err := p.parseDraftConfig()
	if err != nil {
		return err
	}
	assignments, err := p.assignments(own)
	if err != nil {
		return err
	}
	for _, assignment := range assignments {
		_, value, found := strings.Cut(assignment, "=")
		key := confedit.Key(strings.Split(settingName(assignment), "."))
		if value = strings.TrimSpace(value); !found || len(key) < 2 {
			return fmt.Errorf("--set %q is not of the form table.key=value", assignment)
		}
		// Numbers, lists, true and false are written in JSON as in TOML. All else is text.
		if !json.Valid([]byte(value)) {
			value = quote(value)
		}
		err := p.draft.change(PartGpuguard, p.layout.ConfigFile, "", func(text string) (string, error) { return confedit.Set(text, key, value) })
		if err == nil {
			_, err = p.parseDraftConfig()
		}
		if err != nil {
			return fmt.Errorf("cannot set %s: %w", key, err)
		}
	}
	settings, _ := p.parseDraftConfig()
	inForce, _ := config.Parse([]byte(p.draft[p.layout.ConfigFile].before.text))
	p.servicesNeedRestart = settings.Containerd.Address != inForce.Containerd.Address || settings.UpstreamSocket() != inForce.UpstreamSocket() || settings.Log != inForce.Log
	if !p.opts.enables(Checkpoint) || settings.Checkpoint.Mode == config.Off || !settings.Notices.Shutdown {
		return nil
	}
	return p.planLogind(settings.Notices.ShutdownTime.Duration)
}

// assignments lists what the wish and the node call for, beside the operator's own settings.
func (p *Plan) assignments(own config.Config) (assignments []string, _ error) {
	for _, job := range Features {
		if !p.opts.enables(job) {
			assignments = append(assignments, fmt.Sprintf("%s.mode=%s", job, config.Off))
		} else if p.opts.Mode != "" {
			assignments = append(assignments, fmt.Sprintf("%s.mode=%s", job, p.opts.Mode))
		}
	}
	containerd := p.layout.Containerd.Socket
	// Where none runs, the distribution's usual socket is only a guess.
	if guess := p.layout.Containerd.Process == 0 && own.Containerd.Address != defaultSocket; !guess && socket.Path(own.Containerd.Address) != containerd {
		assignments = append(assignments, "containerd.address="+containerd)
	}
	switch taken := socket.Path(p.record.ImageEndpoint); {
	case !p.opts.enables(Reserve) || taken == "" || taken == containerd || taken == socket.Path(own.Reserve.Upstream):
	case own.Reserve.Upstream != "":
		return nil, fmt.Errorf("kubelet pulls through %s, but reserve.upstream in %s is %s; make them agree", taken, p.layout.ConfigFile, own.Reserve.Upstream)
	default:
		p.note("kubelet's images came from %s, so the gate passes its calls there.", taken)
		assignments = append(assignments, "reserve.upstream="+taken)
	}
	return append(assignments, p.opts.Settings...), nil
}

func (p *Plan) parseDraftConfig() (config.Config, error) {
	file, err := p.draft.read(p.layout.ConfigFile)
	if err != nil {
		return config.Config{}, err
	}
	settings, err := config.Parse([]byte(file.text))
	if err != nil {
		return settings, fmt.Errorf("%s: %w", p.layout.ConfigFile, err)
	}
	return settings, nil
}

func quote(text string) string {
	quoted, _ := json.Marshal(text)
	return string(quoted)
}
