"""Model repos in the forms that people push, as a dict of file names and bytes."""

import io
import itertools
import json

import safetensors.torch
import torch
import transformers

INDEX = "model.safetensors.index.json"
_NUMBERS = itertools.count()


def publish(files, origin, hub, parent, **settings):
    """The location of a new repo on the stand-in Hub, or of a new folder. A file that is None is left out."""
    name, files = f"repo-{next(_NUMBERS)}", {path: data for path, data in files.items() if data is not None}
    if origin == "hub":
        hub.push(f"pushed/{name}", files, **settings)
        return f"pushed/{name}"
    for path, data in files.items():
        (parent / name / path).parent.mkdir(parents=True, exist_ok=True)
        (parent / name / path).write_bytes(data)
    return str(parent / name)


def edited(files, name, **changes):
    return {name: json.dumps(json.loads(files[name]) | changes).encode()}


def shards_of(files):
    return sorted(name for name in files if name.endswith(".safetensors") and files[name] is not None)


def tensors_of(files):
    return {k: v for name in shards_of(files) for k, v in safetensors.torch.load(files[name]).items()}


def without_weights(files):
    return dict.fromkeys((*shards_of(files), INDEX))


def with_tensors(files, change):
    """One file of what `change` makes of the tensors. One that it sets to None is left out."""
    tensors = {name: t.clone() for name, t in change(tensors_of(files)).items() if t is not None}
    return without_weights(files) | {"model.safetensors": safetensors.torch.save(tensors, {"format": "pt"})}


def pickled(value, *, legacy=False):
    torch.save(value, buffer := io.BytesIO(), _use_new_zipfile_serialization=not legacy)
    return buffer.getvalue()


def as_pickles(files, *, legacy=False):
    """As transformers saved models until version 4.35."""
    names = {shard: f"pytorch_{shard}".replace(".safetensors", ".bin") for shard in shards_of(files)}
    changes = {new: pickled(safetensors.torch.load(files[old]), legacy=legacy) for old, new in names.items()}
    if files.get(INDEX):
        weight_map = {name: names[shard] for name, shard in json.loads(files[INDEX])["weight_map"].items()}
        changes["pytorch_model.bin.index.json"] = json.dumps({"weight_map": weight_map}).encode()
    return without_weights(files) | changes | {"training_args.bin": b"not weights"}


def logits_of(model):
    """Of a model, or of a folder, which must have every tensor."""
    if not isinstance(model, torch.nn.Module):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(model, output_loading_info=True)
        assert not report["missing_keys"]
    tokens = torch.arange(model.get_input_embeddings().weight.shape[0] - 1, 0, -7)[None]
    with torch.no_grad():
        return model.eval()(input_ids=tokens).logits.float()


def make_adapter(folder, base, *, named=None, revision=None, added_tokens=0, **settings):
    """A LoRA adapter that peft saves, with every trained tensor moved. Returns the logits that peft gives it."""
    import peft

    def load_base():
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        if added_tokens:
            model.resize_token_embeddings(model.config.vocab_size + added_tokens, mean_resizing=False)
        return model

    torch.manual_seed(1)
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(load_base(), peft.LoraConfig(**defaults | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    expected = logits_of(peft.PeftModel.from_pretrained(load_base(), folder))
    path = folder / "adapter_config.json"
    names = {"base_model_name_or_path": str(named or base), "revision": revision}
    path.write_text(json.dumps(json.loads(path.read_text()) | names))
    return expected
