// Sends four messages with Apache's Go client: `go run . NAME_SERVER`.
package main

import (
	"context"
	"log"
	"os"
	"strings"

	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

func main() {
	p, err := producer.NewDefaultProducer(
		producer.WithGroupName("go-peer"),
		producer.WithNsResolver(primitive.NewPassthroughResolver(os.Args[1:2])))
	check(err)
	check(p.Start())
	for _, bodies := range [][]string{{"héllo"}, {strings.Repeat("z", 10000)}, {"first", "second"}} {
		var messages []*primitive.Message
		for _, body := range bodies {
			message := primitive.NewMessage("orders", []byte(body))
			messages = append(messages, message.WithTag("paid").WithKeys([]string{"k1"}))
		}
		result, err := p.SendSync(context.Background(), messages...)
		check(err)
		if result.Status != primitive.SendOK {
			log.Fatal(result)
		}
	}
	check(p.Shutdown())
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
