-- SPDX-License-Identifier: GPL-2.0
-- A Wireshark dissector for RDS over InfiniBand and RoCE, with its extensions. docs/wire.md has the formats.
-- Only the first packet of a frame has a header, so only that is decoded.

local rds = Proto("rds_rdma", "RDS over RDMA")

local HEADER, RECORD = 48, 16
local SEND_FIRST, SEND_ONLY = 0, 4
local CONGESTION_MAP, PACK, CONTROL = 0x01, 0x40, 0x80
local MARKER, MINOR_VERSIONS, TERMS = 0xa1, 0x0003, 24
local CONTROLS = { [1] = "Hello", [2] = "Fill" }
local FLAGS = {
    { 0x01, "congestion_map" }, { 0x02, "ack_required" }, { 0x04, "retransmitted" },
    { 0x20, "rdma_bytes" }, { 0x40, "pack" }, { 0x80, "control" },
}
local FEATURES = {
    { 0x01, "pack" }, { 0x02, "window" }, { 0x04, "heartbeat" }, { 0x08, "incarnation" }, { 0x10, "large_fragments" },
    { 0x80, "may_discard" },
}

local fields = {}
local function declare(kind, name, label, ...)
    fields[name] = ProtoField[kind]("rds_rdma." .. name, label, ...)
end

declare("string", "kind", "Kind")
declare("uint64", "sequence", "Number")
declare("uint64", "ack", "Ack")
declare("uint32", "len", "Length of the message")
declare("uint16", "sport", "Source port")
declare("uint16", "dport", "Destination port")
declare("uint8", "flags", "Flags", base.HEX)
declare("uint8", "credit", "Credits granted")
declare("uint16", "checksum", "Checksum", base.HEX)
declare("uint32", "rdma.key", "Key of the transfer", base.HEX)
declare("uint32", "rdma.bytes", "Bytes transferred")
declare("uint32", "region.key", "Key of the offered region", base.HEX)
declare("uint32", "region.offset", "Offset in that region")
declare("uint8", "control.kind", "Control", base.DEC, CONTROLS)
declare("uint64", "control.value", "Value")
declare("bytes", "data", "Data")
declare("uint8", "cm.major", "Major version")
declare("uint8", "cm.minor", "Minor version")
declare("uint8", "cm.tos", "Type of service")
declare("uint32", "cm.credits", "Receive buffers")
declare("uint8", "cm.features", "Extensions", base.HEX)
declare("uint8", "cm.fragment_shift", "Base 2 logarithm of the fragment size")
declare("uint8", "cm.window", "Receive window")
declare("uint8", "cm.serial", "Number of the sender's latest request")
for group, bits in pairs({ flags = FLAGS, ["cm.features"] = FEATURES }) do
    for _, bit in ipairs(bits) do
        declare("bool", group .. "." .. bit[2], bit[2], 8, nil, bit[1])
    end
end
rds.fields = fields

-- Each extension header's length, and its fields of 4 bytes.
local EXTENSIONS = {
    [2] = { 4, "rdma.key" }, [3] = { 8, "region.key", "region.offset" }, [4] = { 8, "rdma.bytes" },
}

local opcode = Field.new("infiniband.bth.opcode")

local function add_all(tree, bytes, layout)
    for _, item in ipairs(layout) do
        tree:add(fields[item[1]], bytes(item[2], item[3]))
    end
end

local function add_bits(tree, group, bits, byte)
    local subtree = tree:add(fields[group], byte)
    for _, bit in ipairs(bits) do
        subtree:add(fields[group .. "." .. bit[2]], byte)
    end
end

local function has(flags, bit)
    return math.floor(flags / bit) % 2 == 1
end

local function is_header(bytes)
    if bytes:len() < HEADER or bytes(26, 4):uint() ~= 0 then
        return false
    end
    local sum = 0
    for at = 0, HEADER - 2, 2 do
        sum = sum + bytes(at, 2):uint()
    end
    return sum ~= 0 and sum % 0xffff == 0
end

local function add_extensions(tree, bytes)
    local at = 32
    while at < HEADER do
        local extension = EXTENSIONS[bytes(at, 1):uint()]
        if not extension or at + 1 + extension[1] > HEADER then
            return
        end
        for index = 2, #extension do
            tree:add(fields[extension[index]], bytes(at + 1 + 4 * (index - 2), 4))
        end
        at = at + 1 + extension[1]
    end
end

local function add_records(tree, bytes)
    local at, last = HEADER, math.min(bytes:len(), HEADER + bytes(16, 4):uint())
    while at + RECORD <= last do
        local len = math.min(bytes(at + 8, 2):uint(), last - at - RECORD)
        local record = tree:add(bytes(at, RECORD + len), "Message")
        add_all(record, bytes, {
            { "sequence", at, 8 }, { "len", at + 8, 2 }, { "sport", at + 10, 2 }, { "dport", at + 12, 2 },
        })
        add_bits(record, "flags", FLAGS, bytes(at + 14, 1))
        if len > 0 then
            record:add(fields.data, bytes(at + RECORD, len))
        end
        at = at + RECORD + len
    end
end

local function kind_of(bytes)
    local flags = bytes(24, 1):uint()
    if has(flags, CONTROL) then
        return "control"
    elseif has(flags, PACK) then
        return "pack"
    elseif flags == CONGESTION_MAP then
        return "congestion_map"
    end
    return bytes(16, 4):uint() == 0 and bytes(20, 4):uint() == 0 and "bare" or "message"
end

local function dissect_frame(bytes, packet, root)
    local code = opcode()
    if not (code and (code.value == SEND_FIRST or code.value == SEND_ONLY) and is_header(bytes)) then
        return false
    end
    local kind, tree = kind_of(bytes), root:add(rds, bytes())
    packet.cols.protocol = "RDS"
    packet.cols.info = string.format("%s %s, ack %s, %d bytes", kind, tostring(bytes(0, 8):uint64()),
        tostring(bytes(8, 8):uint64()), bytes(16, 4):uint())
    tree:add(fields.kind, kind):set_generated()
    add_all(tree, bytes, {
        { "sequence", 0, 8 }, { "ack", 8, 8 }, { "len", 16, 4 }, { "sport", 20, 2 }, { "dport", 22, 2 },
    })
    add_bits(tree, "flags", FLAGS, bytes(24, 1))
    add_all(tree, bytes, { { "credit", 25, 1 }, { "checksum", 30, 2 } })
    if kind == "control" then
        add_all(tree, bytes, { { "control.kind", 32, 1 }, { "control.value", 33, 8 } })
    elseif kind == "pack" then
        add_records(tree, bytes)
    else
        add_extensions(tree, bytes)
        local len = math.min(bytes:len() - HEADER, bytes(16, 4):uint())
        if len > 0 then
            tree:add(fields.data, bytes(HEADER, len))
        end
    end
    return true
end

-- The terms follow two addresses, of 4 or of 16 bytes.
local function dissect_private_data(bytes, _, root)
    for _, at in ipairs({ 8, 32 }) do
        local major = bytes:len() >= at + TERMS and bytes(at, 1):uint()
        if (major == 3 or major == 4) and bytes(at + 2, 2):uint() == MINOR_VERSIONS then
            local tree = root:add(rds, bytes(0, at + TERMS))
            tree:add(fields.kind, "handshake"):set_generated()
            add_all(tree, bytes, {
                { "cm.major", at, 1 }, { "cm.minor", at + 1, 1 }, { "cm.tos", at + 4, 1 }, { "ack", at + 8, 8 },
                { "cm.credits", at + 16, 4 },
            })
            if bytes(at + 20, 1):uint() == MARKER then
                add_bits(tree, "cm.features", FEATURES, bytes(at + 21, 1))
                add_all(tree, bytes, {
                    { "cm.serial", at + 5, 1 }, { "cm.fragment_shift", at + 22, 1 }, { "cm.window", at + 23, 1 },
                })
            end
            return true
        end
    end
    return false
end

rds:register_heuristic("infiniband.payload", dissect_frame)
-- A protocol can have only one heuristic.
Proto("rds_rdma_cm", "RDS over RDMA, connecting"):register_heuristic("infiniband.mad.cm.private", dissect_private_data)
