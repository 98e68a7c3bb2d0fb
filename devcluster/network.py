"""The cluster's addresses. The pods' bridge is also the node's address, and nothing has a default route."""

NODE_IP = "10.244.0.1"
PODS = "10.244.0.0/24"
SERVICES = "10.96.0.0/16"
API_SERVICE_IP = "10.96.0.1"
API_PORT = 6443
BRIDGE = "cni0"

# Without an address of its own a bridge borrows a port's, and changes it as pods come and go.
SETUP = f"""
hostname devcluster
ip link set lo up
ip link add {BRIDGE} address 02:00:0a:f4:00:01 type bridge
ip address add {NODE_IP}/24 dev {BRIDGE}
ip link set {BRIDGE} up
ip route add {SERVICES} dev {BRIDGE}
"""

CNI = {
    "cniVersion": "1.0.0",
    "name": "devcluster",
    "plugins": [
        {
            "type": "bridge",
            "bridge": BRIDGE,
            "isGateway": True,
            "hairpinMode": True,
            "ipam": {
                "type": "host-local",
                "ranges": [[{"subnet": PODS, "gateway": NODE_IP}]],
                "routes": [{"dst": SERVICES}],
            },
        }
    ],
}
