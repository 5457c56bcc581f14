"""The functions through which every checkpoint passes, by their modules' names.

Scripts import the public ones by name, so a patch of those would come too late. These are looked up at each save.
"""

SAVING_FUNCTIONS = {
    "torch.serialization": "_open_zipfile_writer",
    "torch.distributed.checkpoint.state_dict_saver": "_stateful_to_state_dict",
    "safetensors.torch": "serialize_file",
}
