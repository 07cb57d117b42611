"""Trainer, Accelerate and torch.compile. Lightning and DeepSpeed are in tests/full."""

from stacks import check_stack


def test_trainer_with_its_fused_optimizer_and_a_resume(train):
    loop = """
        from transformers import Trainer, TrainingArguments
        def trainer(steps):
            arguments = TrainingArguments(
                "out", per_device_train_batch_size=4, gradient_accumulation_steps=2, bf16=True,
                use_cpu=True, max_steps=steps, save_steps=6, train_sampling_strategy="sequential",
                optim="adamw_torch_fused", disable_tqdm=True,
            )
            return Trainer(model, arguments, train_dataset=rows)
        trainer(6).train()
        trainer(8).train(resume_from_checkpoint=True)
    """
    files = check_stack(train, loop, "bfloat16").events("checkpoint")
    seen = {(event["action"], event["path"].rpartition("checkpoint-")[2]) for event in files}
    assert {("save", "6/model.safetensors"), ("load", "6/optimizer.pt")} <= seen


def test_accelerate_in_real_float16(train):
    loop = """
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        # On a CPU, Accelerate would run float32 with no scaler.
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)
        opt = torch.optim.AdamW(model.parameters(), fused=True)
        model, opt, batches = accelerator.prepare(model, opt, batches)
        for batch in batches:
            with accelerator.accumulate(model):
                with torch.autocast("cpu", dtype=torch.float16):
                    loss = model(**batch)["loss"]
                accelerator.backward(loss)
                opt.step()
                opt.zero_grad()
    """
    steps = check_stack(train, loop, "float16").events("step")
    assert steps[0]["skipped"]
    assert not steps[-1].get("skipped")


def test_compiling_adds_no_graph_and_no_break(train):
    script = """
        graphs = []
        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph

        class Breaking(nn.Linear):
            def forward(self, x):
                x = super().forward(x)
                torch._dynamo.graph_break()
                return x.tanh()

        whole = torch.compile(nn.Sequential(Breaking(4, 4), nn.Linear(4, 4)), backend=backend)
        regional = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.GELU()))
        regional[1].compile(backend=backend)
        loss_of = torch.compile(lambda x: x.square().mean(), backend=backend)
        opt = torch.optim.AdamW([*whole.parameters(), *regional.parameters()])
        for step in range(6):
            opt.zero_grad()
            loss = loss_of(regional(whole(torch.randn(8, 4))))
            loss.backward()
            opt.step()
        print(graphs, loss.item())
    """
    watched = train(script)
    assert watched.stdout == train(script, None).stdout
    assert len(watched.events("step")) == 6


def test_a_compiled_step_function_is_watched_from_outside(train):
    script = """
        model = nn.Linear(4, 4)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)

        @torch.compile(backend="aot_eager")
        def forward_and_backward(x):
            model(x).square().mean().backward()

        for step in range(4):
            opt.zero_grad()
            forward_and_backward(torch.full((2, 4), torch.nan if step == 2 else 1.0))
            opt.step()
            print(model.weight.sum().item())
    """
    watched = train(script)
    assert watched.stdout == train(script, None).stdout
    assert [(found["kind"], found["step"]) for found in watched.findings] == [
        ("non-finite-input", 2)
    ]
