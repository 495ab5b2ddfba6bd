package node

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	typedresourcev1 "k8s.io/client-go/kubernetes/typed/resource/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/keyutil"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpuguard/gpuguard/internal/paths"
)

const (
	// adminKubeconfig is where kubectl looks, since workDir is HOME.
	adminKubeconfig = workDir + "/.kube/config"
	// KubeletKubeconfig has the credentials of the node itself.
	KubeletKubeconfig = workDir + "/kubelet.kubeconfig"
	// KubeletConfigFile is its main file.
	KubeletConfigFile = workDir + "/kubelet.yaml"
)

const kubeconfigTemplate = `apiVersion: v1
kind: Config
clusters: [{name: test, cluster: {server: "https://` + nodeIP + `:6443", certificate-authority: ` + workDir + `/pki/apiserver.crt}}]
users: [{name: user, user: {token: %q}}]
contexts: [{name: test, context: {cluster: test, user: user}}]
current-context: test
`

// The eviction thresholds are upstream's defaults.
const kubeletConfigTemplate = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://` + ContainerdSocket + `
imageServiceEndpoint: unix://%s
cgroupDriver: %s
failSwapOn: false
failCgroupV1: false
makeIPTablesUtilChains: false
oomScoreAdj: 0
maxOpenFiles: 1024
volumePluginDir: /var/lib/kubelet/volume-plugins
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
nodeStatusUpdateFrequency: %s
volumeStatsAggPeriod: %s
evictionPressureTransitionPeriod: 1s
`

// startControlPlane runs the API server with the Node authorizer, so that the
// agent has no more rights than kubelet's credentials give in production. Pods
// name their node, and so need no scheduler. With serviceAccounts they need the controller manager.
func (n *Node) startControlPlane(ctx context.Context, serviceAccounts bool) error {
	disabled := "TaintNodesByCondition"
	if !serviceAccounts {
		disabled += ",ServiceAccount"
	}
	key, err := keyutil.MakeEllipticPrivateKeyPEM()
	adminToken, kubeletToken := rand.Text(), rand.Text()
	err = errors.Join(err,
		WriteFile(workDir+"/accounts.key", string(key)),
		WriteFile(workDir+"/tokens.csv", fmt.Sprintf("%s,admin,1,system:masters\n%s,system:node:%s,2,system:nodes\n", adminToken, kubeletToken, Name)),
		WriteFile(adminKubeconfig, fmt.Sprintf(kubeconfigTemplate, adminToken)),
		WriteFile(KubeletKubeconfig, fmt.Sprintf(kubeconfigTemplate, kubeletToken)),
	)
	if err != nil {
		return err
	}
	etcd := &Daemon{name: "etcd", args: []string{"etcd", "--data-dir=etcd", "--logger=zap", "--log-level=error"}, ready: dialCheck("tcp", "127.0.0.1:2379")}
	if err := etcd.Start(ctx); err != nil {
		return err
	}
	n.APIServer = &Daemon{name: "kube-apiserver", ready: n.connect, args: []string{
		"kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--cert-dir=pki", "--token-auth-file=tokens.csv",
		"--bind-address=" + nodeIP, "--advertise-address=" + nodeIP, "--service-cluster-ip-range=10.202.0.0/24",
		"--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key", "--service-account-issuer=https://kubernetes.test",
		"--authorization-mode=Node,RBAC", "--enable-admission-plugins=NodeRestriction", "--disable-admission-plugins=" + disabled,
		"--allow-privileged", "--kubelet-preferred-address-types=InternalIP",
		// The cache wants progress reports that Debian's etcd does not give.
		"--watch-cache=false",
	}}
	return n.APIServer.Start(ctx)
}

func addRuntimeClasses(ctx context.Context) error {
	const class = "---\n{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: %s}, handler: %[1]s}\n"
	var classes strings.Builder
	for _, runtime := range []Runtime{Stock, GuardedByType, StockNVIDIA, GuardedNVIDIA} {
		fmt.Fprintf(&classes, class, runtime)
	}
	if err := WriteFile(workDir+"/classes.yaml", classes.String()); err != nil {
		return err
	}
	_, err := Run(ctx, "kubectl", "create", "--validate=false", "-f", filepath.Join(sourceDir(), "packaging/runtimeclass.yaml"), "-f", workDir+"/classes.yaml")
	return err
}

// RunController runs kube-scheduler or kube-controller-manager until the test ends.
func (*Node) RunController(t *testing.T, program string, flags ...string) {
	t.Helper()
	controller := &Daemon{
		name: program, ready: func(context.Context) error { return nil },
		args: append([]string{requireTool(t, "bin", program), "--kubeconfig=" + adminKubeconfig, "--leader-elect=false", "--secure-port=0"}, flags...),
	}
	require.NoError(t, controller.Start(t.Context()))
	t.Cleanup(func() { controller.Stop(syscall.SIGKILL) })
}

// connect fails until the API server has written its certificate and is ready.
func (n *Node) connect(ctx context.Context) error {
	cfg, err := clientcmd.BuildConfigFromFlags("", adminKubeconfig)
	if err != nil {
		return err
	}
	cfg.QPS, cfg.WarningHandler = -1, rest.NoWarnings{}
	if n.API, err = typedcorev1.NewForConfig(cfg); err != nil {
		return err
	}
	if n.claims, err = typedresourcev1.NewForConfig(cfg); err != nil {
		return err
	}
	if err := n.API.RESTClient().Get().AbsPath("/readyz").Do(ctx).Error(); err != nil {
		return err
	}
	_, err = n.API.Namespaces().Get(ctx, metav1.NamespaceDefault, metav1.GetOptions{})
	return err
}

// StartKubelet starts kubelet afresh, on a node with no pods: with containerd as its image service for
// [Stock], and otherwise with the gate. The settings are further lines of its file.
func (n *Node) StartKubelet(ctx context.Context, images Runtime, settings ...string) error {
	return n.StartKubeletWith(ctx, images, nil, settings...)
}

// StartKubeletWith is [Node.StartKubelet] with further flags.
func (n *Node) StartKubeletWith(ctx context.Context, images Runtime, flags []string, settings ...string) error {
	endpoint := paths.GateSocket
	if images == Stock {
		endpoint = ContainerdSocket
	}
	if n.Kubelet != nil {
		n.Kubelet.Stop(syscall.SIGTERM)
		n.plugin.server.Stop()
	}
	// Kubelet admits its first pods before it forgets the GPUs of those that are gone.
	if err := os.RemoveAll(DeviceCheckpoint); err != nil {
		return err
	}
	if err := WriteFile(KubeletConfigFile, fmt.Sprintf(kubeletConfigTemplate, endpoint, "cgroupfs", "1s", "2s")+strings.Join(settings, "\n")); err != nil {
		return err
	}
	n.Kubelet = &Daemon{name: "kubelet", ready: checkKubeletReady, args: append([]string{
		"kubelet", "--config=" + KubeletConfigFile, "--kubeconfig", KubeletKubeconfig, "--node-ip=" + nodeIP, "--housekeeping-interval=2s",
	}, flags...)}
	if err := n.Kubelet.Supervise(ctx); err != nil {
		return err
	}
	if err := n.startGPUPlugin(ctx); err != nil {
		return err
	}
	return n.waitAllocatable(ctx, GPUResource, len(GPUs))
}

// checkKubeletReady asks for the plugin socket too. Kubelet opens that only after it has cleared the plugins'
// directory, and now and then crashes before it does.
func checkKubeletReady(ctx context.Context) error {
	return errors.Join(dialCheck("unix", podResourcesSocket)(ctx), dialCheck("unix", pluginapi.KubeletSocket)(ctx))
}

// AwaitKubelet has the device plugin find a kubelet that has restarted, as a real one does by itself.
func (n *Node) AwaitKubelet(ctx context.Context) error {
	if n.plugin != nil {
		n.plugin.server.Stop()
	}
	if err := Eventually(ctx, Timeout(), "kubelet", func() error { return checkKubeletReady(ctx) }); err != nil {
		return err
	}
	if err := n.startGPUPlugin(ctx); err != nil || n.API == nil {
		return err
	}
	return n.waitAllocatable(ctx, GPUResource, len(GPUs))
}

func (n *Node) waitAllocatable(ctx context.Context, resource string, count int) error {
	return n.WaitNode(ctx, "be ready with its "+resource, func(node *corev1.Node) bool {
		devices := node.Status.Allocatable[corev1.ResourceName(resource)]
		return HasCondition(node, corev1.NodeReady) && devices.Value() == int64(count)
	})
}

// WaitNode waits until the Node object passes a check.
func (n *Node) WaitNode(ctx context.Context, what string, check func(*corev1.Node) bool) error {
	return Eventually(ctx, Timeout(), "the node to "+what, func() error {
		node, err := n.API.Nodes().Get(ctx, Name, metav1.GetOptions{})
		if err == nil && !check(node) {
			return fmt.Errorf("its conditions are %v", node.Status.Conditions)
		}
		return err
	})
}

// ClearDiskPressure empties the disk, and waits until kubelet, if there is one, takes pods again.
func (n *Node) ClearDiskPressure(ctx context.Context) error {
	if err := errors.Join(n.RemoveBallast(), n.RemoveImages(ctx)); err != nil || n.API == nil {
		return err
	}
	return n.WaitNode(ctx, "be without pressure", func(node *corev1.Node) bool {
		return !HasCondition(node, corev1.NodeDiskPressure) && !HasCondition(node, corev1.NodeMemoryPressure)
	})
}

// HasCondition reports whether one of a node's conditions is true.
func HasCondition(node *corev1.Node, kind corev1.NodeConditionType) bool {
	for _, condition := range node.Status.Conditions {
		if condition.Type == kind {
			return condition.Status == corev1.ConditionTrue
		}
	}
	return false
}
