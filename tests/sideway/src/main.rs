//! `sideway-transfer server|client ADDRESS`: the client sends a message, and the server checks it.

use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::completion::GenericCompletionQueue;
use sideway::ibverbs::queue_pair::{
    PostSendGuard, QueuePair, QueuePairState, SetScatterGatherEntry, WorkRequestFlags,
};
use sideway::rdmacm::communication_manager::{
    ConnectionParameter, EventChannel, EventType, PortSpace,
};

const LEN: u32 = 300_000;
const PATIENCE: Duration = Duration::from_secs(5);

fn main() -> Result<(), Box<dyn Error>> {
    let [_, role, address] = &Vec::from_iter(std::env::args())[..] else { panic!("bad usage") };
    let (is_server, address) = (role == "server", SocketAddr::new(address.parse()?, 7175));
    let channel = EventChannel::new()?;
    let expect = |wanted| {
        let event = channel.get_cm_event().unwrap();
        assert_eq!(event.event_type(), wanted);
        event.cm_id().unwrap()
    };

    let first = channel.create_id(PortSpace::Tcp)?;
    let id = if is_server {
        first.bind_addr(address)?;
        first.listen(1)?;
        println!("[listening]");
        expect(EventType::ConnectRequest)
    } else {
        first.resolve_addr(None, address, PATIENCE)?;
        expect(EventType::AddressResolved).resolve_route(PATIENCE)?;
        expect(EventType::RouteResolved)
    };

    let message: Vec<_> = (0..LEN).map(|at| (at % 251) as u8).collect();
    let mut buffer = if is_server { vec![0; message.len()] } else { message.clone() };
    let start = buffer.as_mut_ptr() as u64;
    let context = id.get_device_context().unwrap();
    let pd = context.alloc_pd()?;
    // SAFETY: the buffer outlives the region.
    let mr = unsafe { pd.reg_mr(start as usize, buffer.len(), AccessFlags::LocalWrite) }?;
    let cq = GenericCompletionQueue::from(context.create_cq_builder().setup_cqe(4).build_ex()?);
    let mut qp =
        pd.create_qp_builder().setup_send_cq(cq.clone()).setup_recv_cq(cq.clone()).build_ex()?;
    let mut offer = ConnectionParameter::new();
    offer.setup_qp_number(qp.qp_number());

    qp.modify(&id.get_qp_attr(QueuePairState::Init)?)?;
    let ready = [QueuePairState::ReadyToReceive, QueuePairState::ReadyToSend];
    if is_server {
        let mut list = qp.start_post_recv();
        // SAFETY: that is the region.
        unsafe { list.construct_wr(1).setup_sge(mr.lkey(), start, LEN) };
        list.post()?;
        ready.into_iter().for_each(|state| qp.modify(&id.get_qp_attr(state).unwrap()).unwrap());
        id.accept(offer)?;
        expect(EventType::Established);
    } else {
        id.connect(offer)?;
        expect(EventType::ConnectResponse);
        ready.into_iter().for_each(|state| qp.modify(&id.get_qp_attr(state).unwrap()).unwrap());
        id.establish()?;
        let mut list = qp.start_post_send();
        let send = list.construct_wr(1, WorkRequestFlags::Signaled).setup_send();
        // SAFETY: that is the region.
        unsafe { send.setup_sge(mr.lkey(), start, LEN) };
        list.post()?;
    }

    let completion = || cq.start_poll().ok()?.next().map(|it| (it.wr_id(), it.status()));
    assert_eq!(std::iter::repeat_with(completion).flatten().next(), Some((1, 0)));
    assert!(buffer == message);
    if !is_server {
        id.disconnect()?;
    }
    expect(EventType::Disconnected);
    println!("verified");
    Ok(())
}
