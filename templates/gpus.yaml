# Cards for `llama plan --hardware`. `memory` is in MiB as the driver reports it, and `bandwidth` in GB/s.
# A card in this machine takes an entry's bandwidth if its name has that entry's words, and no others but those in `also`.
t4: {name: NVIDIA T4, capability: [7, 5], memory: 15360, bandwidth: 320}
a10: {name: NVIDIA A10, capability: [8, 6], memory: 23028, bandwidth: 600}
a10g: {name: NVIDIA A10G, capability: [8, 6], memory: 23028, bandwidth: 600}
a40: {name: NVIDIA A40, capability: [8, 6], memory: 46068, bandwidth: 696}
a100: {name: NVIDIA A100, also: 80GB PCIe, capability: [8, 0], memory: 81920, bandwidth: 1935}
a100-sxm: {name: NVIDIA A100 SXM4 80GB, capability: [8, 0], memory: 81920, bandwidth: 2039}
a100-40gb: {name: NVIDIA A100 40GB, also: PCIe SXM4, capability: [8, 0], memory: 40960, bandwidth: 1555}
l4: {name: NVIDIA L4, capability: [8, 9], memory: 23034, bandwidth: 300}
l40s: {name: NVIDIA L40S, capability: [8, 9], memory: 46068, bandwidth: 864}
h100: {name: NVIDIA H100, also: 80GB HBM3 SXM5, capability: [9, 0], memory: 81559, bandwidth: 3350}
h100-pcie: {name: NVIDIA H100 PCIe, capability: [9, 0], memory: 81559, bandwidth: 2000}
h100-nvl: {name: NVIDIA H100 NVL, capability: [9, 0], memory: 95830, bandwidth: 3938}
h200: {name: NVIDIA H200, also: NVL, capability: [9, 0], memory: 143771, bandwidth: 4800}
rtx3060: {name: NVIDIA RTX 3060, capability: [8, 6], memory: 12288, bandwidth: 360}
rtx3080: {name: NVIDIA RTX 3080, capability: [8, 6], memory: 10240, bandwidth: 760}
rtx3090: {name: NVIDIA RTX 3090, capability: [8, 6], memory: 24576, bandwidth: 936}
rtx4070: {name: NVIDIA RTX 4070, capability: [8, 9], memory: 12282, bandwidth: 504}
rtx4080: {name: NVIDIA RTX 4080, capability: [8, 9], memory: 16376, bandwidth: 717}
rtx4090: {name: NVIDIA RTX 4090, capability: [8, 9], memory: 24564, bandwidth: 1008}
rtx5090: {name: NVIDIA RTX 5090, capability: [12, 0], memory: 32607, bandwidth: 1792}
a6000: {name: NVIDIA RTX A6000, capability: [8, 6], memory: 49140, bandwidth: 768}
rtx6000-ada: {name: NVIDIA RTX 6000 Ada, also: Generation, capability: [8, 9], memory: 49140, bandwidth: 960}
mi300x: {name: AMD MI300X, also: OAM, platform: rocm, capability: [9, 4], memory: 196592, bandwidth: 5300}
