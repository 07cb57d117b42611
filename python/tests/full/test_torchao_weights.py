"""torchao's wrapper inside FSDP2's DTensor: two subclasses, neither with memory of its own."""


def test_a_sharded_float8_weight_is_read(train):
    script = """
        from torch.distributed.fsdp import fully_shard
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
        from ulpscope.integrations.torchao import recipe_of
        from ulpscope.observe.measure import Reading

        torch.distributed.init_process_group("gloo", "file:store", rank=0, world_size=1)
        model = nn.Sequential(nn.Linear(16, 16))
        extremes = [value.item() for value in model[0].weight.aminmax()]
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        convert_to_float8_training(model, config=config)
        fully_shard(model, mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (1,)))
        print(Reading(model[0].weight).numbers == extremes, recipe_of(model[0]))
    """
    assert train(script).stdout == "True fp8 tensorwise\n"


def test_a_float8_layer_is_not_blamed_for_the_infinity_that_it_gets(train):
    script = """
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        class Exp(nn.Module):
            def forward(self, x):
                return (x * 1e4).exp()

        model = nn.Sequential(nn.Linear(16, 16), Exp(), nn.Linear(16, 16))
        convert_to_float8_training(model, config=Float8LinearConfig(emulate=True))
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.randn(16, 16)).sum().backward()
        opt.step()
    """
    (finding,) = train(script).findings
    assert (finding["kind"], finding["module"], finding["op"]) == ("overflow", "1", "exp")
