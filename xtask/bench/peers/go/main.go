// Apache's Go client: `peer NAME_SERVER`. src/job.rs describes jobs and outcomes.
package main

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"log"
	"math"
	"math/rand"
	"os"
	"runtime/debug"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
	"github.com/apache/rocketmq-client-go/v2/rlog"
)

const (
	starts    = 4096
	orderKeys = 1000
	queues    = 16
)

// selector puts a message with a lane, held in its flag, into that queue; others take turns.
type selector struct{ producer.QueueSelector }

func (s selector) Select(m *primitive.Message, all []*primitive.MessageQueue, last string) *primitive.MessageQueue {
	if m.Flag > 0 {
		return all[int(m.Flag-1)%len(all)]
	}
	return s.QueueSelector.Select(m, all, last)
}

type offer struct {
	at      time.Time
	number  int64
	message *primitive.Message
}

type job struct {
	producer         rocketmq.Producer
	mode, topic      string
	size, width      int
	millis, messages int64
	random           []byte
	deadline         time.Time
	offered, failed  atomic.Int64
	buckets          [0x6000]atomic.Uint32
}

func main() {
	rlog.SetLogLevel("error")
	// Its heap is so small that the default would collect many times a second.
	debug.SetGCPercent(400)
	p, err := rocketmq.NewProducer(
		producer.WithGroupName("bench-go"),
		// A full window of large bodies may wait for longer than the default 3 s.
		producer.WithSendMsgTimeout(30*time.Second),
		producer.WithNsResolver(primitive.NewPassthroughResolver(os.Args[1:2])),
		producer.WithQueueSelector(selector{producer.NewRoundRobinQueueSelector()}))
	check(err)
	check(p.Start())
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		j := &job{producer: p}
		_, err := fmt.Sscan(lines.Text(), &j.mode, &j.topic, &j.size, &j.width, &j.millis, &j.messages)
		check(err)
		check(json.NewEncoder(os.Stdout).Encode(j.run()))
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func (j *job) run() map[string]any {
	j.random = make([]byte, j.size+starts)
	rand.New(rand.NewSource(1)).Read(j.random)
	started := time.Now()
	j.deadline = started.Add(time.Duration(j.millis) * time.Millisecond)
	switch j.mode {
	case "single", "concurrent":
		j.sendEach()
	case "ordered":
		j.sendInOrder()
	default:
		j.pipeline()
	}
	nanos := time.Since(started)
	latencies := map[int]uint32{}
	for bucket := range j.buckets {
		if count := j.buckets[bucket].Load(); count > 0 {
			latencies[bucket] = count
		}
	}
	return map[string]any{"nanos": nanos, "failed": j.failed.Load(), "latencies": latencies}
}

// offers yields messages until the job is over.
func (j *job) offers(yield func(offer) bool) {
	for {
		now, number := time.Now(), j.offered.Add(1)-1
		if number >= j.messages || now.After(j.deadline) {
			return
		}
		body := append([]byte(nil), j.random[number%starts:][:j.size]...)
		message := primitive.NewMessage(j.topic, body).WithTag("tag")
		message.WithProperty(primitive.PropertyKeys, strconv.FormatInt(number, 10))
		if !yield(offer{now, number, message}) {
			return
		}
	}
}

func (j *job) record(o offer, result *primitive.SendResult, err error) {
	if err == nil && result.Status == primitive.SendOK {
		j.buckets[math.Float32bits(float32(time.Since(o.at)))>>16].Add(1)
	} else if j.failed.Add(1) == 1 {
		log.Println("the first failure:", err, result)
	}
}

func (j *job) send(o offer) {
	result, err := j.producer.SendSync(context.Background(), o.message)
	j.record(o, result, err)
}

func (j *job) sendEach() {
	var senders sync.WaitGroup
	for range j.width {
		senders.Add(1)
		go func() {
			defer senders.Done()
			for o := range j.offers {
				j.send(o)
			}
		}()
	}
	senders.Wait()
}

// windowed starts each message once there is room, and waits for all. start must call done once.
func (j *job) windowed(start func(o offer, done func())) {
	taken := make(chan struct{}, j.width-1)
	done := func() { <-taken }
	for o := range j.offers {
		start(o, done)
		taken <- struct{}{}
	}
	for range cap(taken) {
		taken <- struct{}{}
	}
}

func (j *job) pipeline() {
	j.windowed(func(o offer, done func()) {
		finish := func(_ context.Context, result *primitive.SendResult, err error) {
			j.record(o, result, err)
			done()
		}
		if err := j.producer.SendAsync(context.Background(), finish, o.message); err != nil {
			go finish(context.Background(), nil, err)
		}
	})
}

// sendInOrder has one sender for each queue, since asynchronous sends may overtake each other.
func (j *job) sendInOrder() {
	type waiting struct {
		offer
		done func()
	}
	var lanes [queues]chan waiting
	for index := range lanes {
		lanes[index] = make(chan waiting, j.width)
		defer close(lanes[index])
		go func() {
			for next := range lanes[index] {
				j.send(next.offer)
				next.done()
			}
		}()
	}
	j.windowed(func(o offer, done func()) {
		lane := o.number % orderKeys % queues
		o.message.Flag = int32(lane + 1)
		lanes[lane] <- waiting{o, done}
	})
}
