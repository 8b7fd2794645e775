//! The numbers of Linux's `rdma/rdma_netlink.h` that we use, named as there.

/// The top six bits of a message's type, for the client that deals with devices.
pub const NLDEV: u16 = 5;

/// The other ten.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Command(pub u16);

impl Command {
    pub const BITS: u32 = 10;

    pub const GET: Self = Self(1);
    pub const NEWLINK: Self = Self(3);
    pub const DELLINK: Self = Self(4);
    pub const PORT_GET: Self = Self(5);
    pub const SYS_GET: Self = Self(6);
    pub const RES_GET: Self = Self(9);
    pub const RES_QP_GET: Self = Self(10);
    pub const RES_CM_ID_GET: Self = Self(11);
    pub const RES_CQ_GET: Self = Self(12);
    pub const RES_MR_GET: Self = Self(13);
    pub const RES_PD_GET: Self = Self(14);
    pub const STAT_GET: Self = Self(17);
    pub const RES_QP_GET_RAW: Self = Self(19);
    pub const RES_CQ_GET_RAW: Self = Self(20);
    pub const RES_MR_GET_RAW: Self = Self(21);
    pub const RES_CTX_GET: Self = Self(22);
    pub const RES_SRQ_GET: Self = Self(23);
    pub const STAT_GET_STATUS: Self = Self(24);
    pub const RES_SRQ_GET_RAW: Self = Self(25);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attribute {
    DevIndex = 1,
    DevName = 2,
    PortIndex = 3,
    CapFlags = 4,
    FwVersion = 5,
    NodeGuid = 6,
    SysImageGuid = 7,
    SubnetPrefix = 8,
    Lid = 9,
    SmLid = 10,
    Lmc = 11,
    PortState = 12,
    PortPhysState = 13,
    DevNodeType = 14,
    ResSummary = 15,
    ResSummaryEntry = 16,
    ResSummaryEntryName = 17,
    ResSummaryEntryCurr = 18,
    ResQp = 19,
    ResQpEntry = 20,
    ResLqpn = 21,
    ResRqpn = 22,
    ResRqPsn = 23,
    ResSqPsn = 24,
    ResPathMigState = 25,
    ResType = 26,
    ResState = 27,
    ResPid = 28,
    ResKernName = 29,
    ResCmId = 30,
    ResCmIdEntry = 31,
    ResPs = 32,
    ResSrcAddr = 33,
    ResDstAddr = 34,
    ResCq = 35,
    ResCqEntry = 36,
    ResCqe = 37,
    ResUsecnt = 38,
    ResMr = 40,
    ResMrEntry = 41,
    ResRkey = 42,
    ResLkey = 43,
    ResMrlen = 45,
    ResPd = 46,
    ResPdEntry = 47,
    NdevIndex = 50,
    NdevName = 51,
    ResPdn = 60,
    ResCqn = 61,
    ResMrn = 62,
    ResCmIdn = 63,
    ResCtxn = 64,
    LinkType = 65,
    NetnsMode = 66,
    DevProtocol = 67,
    StatMode = 74,
    StatRes = 75,
    StatHwcounters = 80,
    StatHwcounterEntry = 81,
    StatHwcounterEntryName = 82,
    StatHwcounterEntryValue = 83,
    DevDim = 84,
    ResRaw = 85,
    ResCtx = 86,
    ResCtxEntry = 87,
    ResSrq = 88,
    ResSrqEntry = 89,
    ResSrqn = 90,
    MinRange = 91,
    MaxRange = 92,
    CopyOnFork = 93,
    StatHwcounterIndex = 94,
}
