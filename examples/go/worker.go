package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "example/gen/skidway/v1"
)

// slots is how many records the worker handles at once. It asks for no more, so none waits here while others are idle.
const slots = 8

// handle is the job. If it fails, the record is tried again later, and after its last attempt becomes a dead letter.
func handle(lease *pb.Lease, record *pb.Record) error {
	fmt.Printf("%d %d %q attempt %d\n", lease.Partition, record.Offset, record.Value, lease.Attempt)
	pause, err := time.ParseDuration(string(record.Value))
	time.Sleep(pause)
	return err
}

// A worker outlives its streams, as its leases do.
type worker struct {
	id          *pb.Worker
	running     map[int64]int // The number of running records, by lease.
	busy        int
	verdicts    chan *pb.Verdict
	unconfirmed []*pb.WorkRequest
	sequence    int64
	extend      *time.Ticker
	interrupt   chan os.Signal
	stopping    bool
}

// work handles a queue's records until Ctrl-C, and then finishes those that it has.
func work(queues pb.QueueServiceClient, topic, queue string) error {
	create := &pb.CreateQueueRequest{Name: queue, Settings: &pb.QueueSettings{Topics: []string{topic}}, IfMissing: true}
	created, err := queues.CreateQueue(context.Background(), create)
	if err != nil {
		return err
	}
	w := &worker{
		id:        &pb.Worker{Queue: queue, Id: rand.Text()},
		running:   map[int64]int{},
		verdicts:  make(chan *pb.Verdict, slots),
		extend:    time.NewTicker(time.Duration(created.Settings.GetLeaseMs()) * time.Millisecond / 3),
		interrupt: make(chan os.Signal, 1),
	}
	signal.Notify(w.interrupt, os.Interrupt)
	for {
		err := w.serve(queues)
		if code := status.Code(err); code != codes.Unavailable && code != codes.Unknown && code != codes.DeadlineExceeded {
			return err
		}
		log.Print(err)
		select {
		case <-w.interrupt:
			return errors.New("stopped while no broker answers: unconfirmed records will be handed out again")
		case <-time.After(200 * time.Millisecond):
		}
	}
}

// serve works on one stream. Send's errors go unchecked because Recv reports them, with the broker's reason.
func (w *worker) serve(queues pb.QueueServiceClient) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	stream, err := queues.Work(ctx)
	if err != nil {
		return err
	}
	_ = stream.Send(&pb.WorkRequest{Worker: w.id, Credit: w.credit(slots - w.busy)})
	for _, request := range w.unconfirmed {
		_ = stream.Send(&pb.WorkRequest{Sequence: request.Sequence, Verdicts: request.Verdicts})
	}
	send := func(request *pb.WorkRequest) {
		w.sequence++
		request.Sequence = w.sequence
		w.unconfirmed = append(w.unconfirmed, request)
		_ = stream.Send(request)
	}

	replies, ended := make(chan *pb.WorkResponse), make(chan error, 1)
	go func() {
		for {
			reply, err := stream.Recv()
			if err != nil {
				ended <- err
				return
			}
			replies <- reply
		}
	}()

	for {
		if w.stopping && w.busy == 0 && len(w.unconfirmed) == 0 {
			_ = stream.CloseSend()
		}
		select {
		case reply := <-replies:
			w.unconfirmed = slices.DeleteFunc(w.unconfirmed, func(request *pb.WorkRequest) bool {
				return request.Sequence <= reply.ConfirmedSequence
			})
			for _, lease := range reply.Leases {
				w.start(lease)
			}
		case verdict := <-w.verdicts:
			w.busy--
			if w.running[verdict.LeaseId]--; w.running[verdict.LeaseId] == 0 {
				delete(w.running, verdict.LeaseId)
			}
			send(&pb.WorkRequest{Verdicts: []*pb.Verdict{verdict}, Credit: w.credit(1)})
		case <-w.extend.C:
			request := &pb.WorkRequest{}
			for id := range w.running {
				request.Extend = append(request.Extend, id)
			}
			if len(request.Extend) > 0 {
				send(request)
			}
		case <-w.interrupt:
			if !w.stopping {
				w.stopping = true
				send(&pb.WorkRequest{WithdrawCredit: true}) // No lease follows its confirmation.
			}
		case err := <-ended:
			if err == io.EOF {
				return nil
			}
			return err
		}
	}
}

func (w *worker) credit(free int) int32 {
	if w.stopping {
		return 0
	}
	return int32(free)
}

func (w *worker) start(lease *pb.Lease) {
	w.busy += len(lease.Records)
	w.running[lease.Id] = len(lease.Records)
	for _, record := range lease.Records {
		go func() {
			verdict := &pb.Verdict{Topic: lease.Topic, Partition: lease.Partition, LeaseId: lease.Id}
			verdict.Offsets, verdict.Outcome = []int64{record.Offset}, pb.Outcome_OUTCOME_ACKNOWLEDGE
			if err := handle(lease, record); err != nil {
				verdict.Outcome, verdict.Error = pb.Outcome_OUTCOME_RETRY, err.Error()
			}
			w.verdicts <- verdict
		}()
	}
}
