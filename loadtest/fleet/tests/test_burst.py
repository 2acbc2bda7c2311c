from ..arrivals import Arrival
from ..load import Load, Workload
from .support import FleetTest, total

CREATES = 30


class Burst(FleetTest):
    def test_thirty_creates_convert_each_layer_once(self) -> None:
        def converted() -> tuple[float, float]:
            return (
                total(self.fleet.builders, "lamina_builder_layers_total", result="converted"),
                total(self.fleet.builders, "lamina_builder_converted_bytes_total"),
            )

        (image,) = self.site.images.family("burst", 1)
        layers, size = converted()
        load = Load(self.client, Workload())
        load.run([Arrival(0, image.name)] * CREATES)

        self.assertEqual([error for request in load.requests for error in request.errors], [])
        self.assertEqual(len({request.sandbox for request in load.requests}), CREATES)
        layers += len(image.layers)
        size += sum(layer.stat().st_size for layer in image.layers)
        self.assertEqual(converted(), (layers, size))
        self.assertEqual(load.sweep(), [])
