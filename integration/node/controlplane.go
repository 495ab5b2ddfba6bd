package node

import (
	"context"
	"crypto/rand"
	"fmt"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	typedresourcev1 "k8s.io/client-go/kubernetes/typed/resource/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/keyutil"
)

const (
	// KubeletKubeconfig is the kubeconfig with the node's credentials.
	KubeletKubeconfig = workDir + "/kubelet.kubeconfig"
	// APIEnvironment is a container's "env" list, in JSON, with the address of the API server.
	// Pods cannot use the address of the kubernetes Service, because no kube-proxy runs.
	APIEnvironment = `[{"name": "KUBERNETES_SERVICE_HOST", "value": "` + nodeIP + `"}, ` +
		`{"name": "KUBERNETES_SERVICE_PORT", "value": "6443"}]`
	// RootCAFlag is the flag that makes kube-controller-manager publish the API server's certificate to pods.
	RootCAFlag = "--root-ca-file=" + apiServerCert

	// adminKubeconfig is at kubectl's default path, because HOME is workDir.
	adminKubeconfig = workDir + "/.kube/config"
	apiServerURL    = "https://" + nodeIP + ":6443"
	apiServerCert   = workDir + "/pki/apiserver.crt"
)

// kubeconfigTemplate takes the user's token as its argument.
const kubeconfigTemplate = `apiVersion: v1
kind: Config
clusters: [{name: test, cluster: {server: "` + apiServerURL + `", certificate-authority: ` + apiServerCert + `}}]
users: [{name: user, user: {token: %q}}]
contexts: [{name: test, context: {cluster: test, user: user}}]
current-context: test
`

// startControlPlane starts etcd and the API server. The API server uses the Node authorizer, so that the agent has only
// the permissions that kubelet's credentials give in production. No scheduler runs: pods set spec.nodeName.
//
// serviceAccounts enables the ServiceAccount admission plugin. Pods then need the objects that
// kube-controller-manager normally creates for service accounts.
func (n *Node) startControlPlane(ctx context.Context, serviceAccounts bool) error {
	disabledPlugins := "TaintNodesByCondition"
	if !serviceAccounts {
		disabledPlugins += ",ServiceAccount"
	}
	if err := writeCredentials(); err != nil {
		return err
	}

	etcd := &Daemon{
		name:  "etcd",
		args:  []string{"etcd", "--data-dir=etcd", "--logger=zap", "--log-level=error"},
		ready: dialCheck("tcp", "127.0.0.1:2379"),
	}
	if err := etcd.Start(ctx); err != nil {
		return err
	}

	n.APIServer = &Daemon{
		name:  "kube-apiserver",
		ready: n.connect,
		args: []string{
			"kube-apiserver",
			"--etcd-servers=http://127.0.0.1:2379",
			"--cert-dir=pki",
			"--token-auth-file=tokens.csv",
			"--bind-address=" + nodeIP,
			"--advertise-address=" + nodeIP,
			"--service-cluster-ip-range=10.202.0.0/24",
			"--service-account-key-file=accounts.key",
			"--service-account-signing-key-file=accounts.key",
			"--service-account-issuer=https://kubernetes.test",
			"--authorization-mode=Node,RBAC",
			"--enable-admission-plugins=NodeRestriction",
			"--disable-admission-plugins=" + disabledPlugins,
			"--allow-privileged",
			"--kubelet-preferred-address-types=InternalIP",
			// The watch cache needs progress notifications, which Debian's etcd does not send.
			"--watch-cache=false",
		},
	}
	return n.APIServer.Start(ctx)
}

// writeCredentials generates the key that signs service account tokens, and a token and a kubeconfig each for the
// administrator and for kubelet.
func writeCredentials() error {
	key, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err != nil {
		return err
	}
	if err := WriteFile(workDir+"/accounts.key", string(key)); err != nil {
		return err
	}

	adminToken := rand.Text()
	kubeletToken := rand.Text()
	tokens := fmt.Sprintf("%s,admin,1,system:masters\n%s,system:node:%s,2,system:nodes\n", adminToken, kubeletToken, Name)
	if err := WriteFile(workDir+"/tokens.csv", tokens); err != nil {
		return err
	}
	if err := WriteFile(adminKubeconfig, fmt.Sprintf(kubeconfigTemplate, adminToken)); err != nil {
		return err
	}
	return WriteFile(KubeletKubeconfig, fmt.Sprintf(kubeconfigTemplate, kubeletToken))
}

// addRuntimeClasses creates a RuntimeClass for every [Runtime]. The class for [Guarded] is the one that is shipped.
func addRuntimeClasses(ctx context.Context) error {
	const (
		classTemplate = "---\n{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: %s}, handler: %[1]s}\n"
		classesFile   = workDir + "/classes.yaml"
	)
	var classes strings.Builder
	for _, runtime := range []Runtime{Stock, GuardedByType, StockNVIDIA, GuardedNVIDIA} {
		fmt.Fprintf(&classes, classTemplate, runtime)
	}
	if err := WriteFile(classesFile, classes.String()); err != nil {
		return err
	}
	shippedClass := filepath.Join(sourceDir(), "packaging/runtimeclass.yaml")
	_, err := Run(ctx, "kubectl", "create", "--validate=false", "-f", shippedClass, "-f", classesFile)
	return err
}

// RunController runs kube-scheduler or kube-controller-manager until the test ends.
func (*Node) RunController(t *testing.T, program string, flags ...string) {
	t.Helper()
	args := []string{requireTool(t, "bin", program), "--kubeconfig=" + adminKubeconfig, "--leader-elect=false", "--secure-port=0"}
	controller := &Daemon{
		name:  program,
		args:  append(args, flags...),
		ready: func(context.Context) error { return nil },
	}
	require.NoError(t, controller.Start(t.Context()))
	t.Cleanup(func() { controller.Stop(syscall.SIGKILL) })
}

// connect creates the node's API clients. It fails until the API server has written its certificate, is ready, and has
// created the default namespace.
func (n *Node) connect(ctx context.Context) error {
	config, err := clientcmd.BuildConfigFromFlags("", adminKubeconfig)
	if err != nil {
		return err
	}
	// A negative value disables the client's rate limit.
	config.QPS = -1
	config.WarningHandler = rest.NoWarnings{}

	n.API, err = typedcorev1.NewForConfig(config)
	if err != nil {
		return err
	}
	n.claims, err = typedresourcev1.NewForConfig(config)
	if err != nil {
		return err
	}

	if err := n.API.RESTClient().Get().AbsPath("/readyz").Do(ctx).Error(); err != nil {
		return err
	}
	_, err = n.API.Namespaces().Get(ctx, metav1.NamespaceDefault, metav1.GetOptions{})
	return err
}
